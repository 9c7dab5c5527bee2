"""Feeds damaged values and records to their readers. `python tests/formats/fuzzing.py ROUNDS [SEED]`

Each must give a value or one of ratoon's errors. The limits on memory and processor time are the process's own,
so a reader that does not stay within them ends it.
"""

import random
import resource
import shutil
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from v1 import format1_app

from ratoon import RatoonError, Threads
from ratoon.ledger.history import History
from ratoon.values.codec import decode, encode
from ratoon.values.fingerprint import fingerprint

READERS = {"decode": decode, "plain": partial(decode, plain=True), "fingerprint": fingerprint}
HUGE = 1 << 8_000_000
ODD = [None, True, 0, 1, 2, -1, 2**63, 1e308, -1e308, float("nan"), "", "$poll", "running", b"", (), ((),), {}]
HEADERS = [bytes([first]) + b"\xff" * 4 for first in (0xC6, 0xC9, 0xDB, 0xDC, 0xDD, 0xDE, 0xDF)]
outcomes = Counter()


def attempt(name, read, given, label):
    try:
        read(given)
        outcomes[name, "read"] += 1
    except Exception as error:
        if not isinstance(error, RatoonError) or isinstance(error.__cause__, MemoryError) or len(str(error)) > 2000:
            sys.exit(f"{name} of {label}: {type(error).__name__}: {str(error)[:300]}")
        outcomes[name, "refused"] += 1


def tagged(code, *parts, name=b""):
    return bytes([0x91 + len(parts), 0xC7, len(name), code]) + name + b"".join(parts)


def crafted():
    size = 2**20
    for header in (b"\xdd" + size.to_bytes(4), b"\xdf" + (size // 2).to_bytes(4) + b"\x00"):
        # Each level claims as many items as the whole has bytes, which is the most that msgpack lets pass.
        yield header * 1000 + bytes(size)
        yield tagged(1, header * 1000) + bytes(size)
    yield from HEADERS
    for levels in (500, 1000, 100_000):
        for level in (b"\x91", b"\x81\x00", tagged(1, b""), tagged(3, b"")):
            yield level * levels + b"\x00"
    names = dict.fromkeys(range(33, 38), b"") | {33: b"Verdict", 34: b"Access", 35: b"Parcel", 36: b"Point"}
    for code in range(40):
        name = b"v1.format1_app:" + names[code] if code in names else b""
        for number in map(encode, (HUGE, -HUGE, 2**63, 1e308, "9" * size, "1e" + "9" * 18)):
            for count in (1, 2, 3, 4):
                yield tagged(code, *[number] * count, name=name)
            yield tagged(2, tagged(code, number, name=name))


def damaged(blob, chance):
    data = bytearray(blob)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randint(0, len(data)), chance.randint(0, len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 4, len(data)])] = chance.choice(
            [b"", chance.randbytes(1), chance.randbytes(1), chance.choice(HEADERS), data[other : other + 20]]
        )
    return bytes(data)


def altered(value, chance):
    """With one part, at any depth, dropped, repeated or replaced."""
    if not isinstance(value, tuple) or not value or chance.random() < 0.1:
        return chance.choice([*ODD, chance.randrange(20)])
    at = chance.randrange(len(value))
    new = chance.choice([(), (chance.choice(value),), *[(altered(value[at], chance),)] * 4])
    return (*value[:at], *new, *value[at + 1 :])


def ledgers():
    with tempfile.TemporaryDirectory() as folder:
        store = Threads(shutil.copy(Path(__file__).parent / "v1/store.db", folder)).store
        found = [tuple(store.read(thread.key, 0)) for thread in store.threads()]
        store.close()
    return found


def main(rounds, seed=0):
    chance, blobs, threads = random.Random(seed), list(map(encode, format1_app.VALUES)), ledgers()
    resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30 + rounds // 200,) * 2)
    for blob in crafted():
        for name, read in READERS.items():
            attempt(name, read, blob, blob[:40])
    for number in range(rounds):
        blob = damaged(chance.choice(blobs), chance)
        for name, read in READERS.items():
            attempt(name, read, blob, blob)
        attempt("history", partial(History, 0), altered(chance.choice(threads), chance), f"round {number}")
    for (name, outcome), count in sorted(outcomes.items()):
        print(name, outcome, count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
