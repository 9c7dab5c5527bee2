"""Strikes real processes and stores with faults, and checks what is left. It needs a POSIX system.

python tests/faults/run.py                          every fault, at its full count
python tests/faults/run.py kill=50 race --seed 7 --store sqlite
"""

import argparse
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import process_faults as process
import store_faults as store
import victim
from case import Case
from failover import failover
from postgres import Postgres

from ratoon import Runner

BOTH, SQLITE, POSTGRES = ("sqlite", "postgres"), ("sqlite",), ("postgres",)
FAULTS = {
    fault.__name__: (fault, count, stores)
    for fault, count, stores in [
        (process.kill, 1000, BOTH),
        (process.race, 100, BOTH),
        (process.ctrl_c, 100, BOTH),
        (process.ctrl_c_twice, 100, BOTH),
        (process.ctrl_c_cli, 100, BOTH),
        (store.full_disk, 100, SQLITE),
        (store.size_limit, 100, SQLITE),
        (store.read_only, 30, BOTH),
        (store.truncated, 200, SQLITE),
        (store.truncated_log, 100, SQLITE),
        (store.locked, 30, BOTH),
        (store.files_read, 100, BOTH),
        (store.files_read_elsewhere, 100, SQLITE),
        (failover, 30, POSTGRES),
    ]
}


class Scene:
    """The threads that meet one kind of fault, in one store."""

    def __init__(self, store, folder, count, seed):
        self.store, self.folder, self.left, self.random = store, folder, count, random.Random(seed)
        self.is_postgres, self.tally = "://" in store, Counter()
        self._span = sorted(self._undisturbed() for _ in range(3))[1]

    def instant(self):
        return self.random.uniform(0, self._span)

    def struck(self, ending):
        self.left -= 1
        self.tally[ending] += 1

    def _undisturbed(self):
        began = time.monotonic()
        assert Case(self.store, self.folder).start().end() == process.RIGHT
        return time.monotonic() - began


def warm_up(kind, folder):
    """Whatever a run imports on first use is imported here, once for all the forked processes."""
    for module in ["ratoon.cli.commands", *["ratoon.stores.postgres", "procrastinate.manager"] * (kind == "postgres")]:
        import_module(module)
    os.environ["FAULT_NOTES"] = str(folder / "warm-up")
    victim.to_the_end_sync(Runner(victim.workflow, store="memory"), "warm-up")


def strike(fault, scene):
    while scene.left > 0:
        try:
            fault(Case(scene.store, scene.folder), scene)
        except Exception:
            traceback.print_exc()
            scene.struck("WRONG")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("faults", nargs="*", metavar="FAULT[=COUNT]", help=", ".join(FAULTS))
    parser.add_argument("--store", choices=BOTH)
    parser.add_argument("--seed", type=int, default=1, help="picks the instants and lengths")
    options, wrong = parser.parse_args(), 0
    wanted = dict(each.partition("=")[::2] for each in options.faults or FAULTS)
    if unknown := wanted.keys() - FAULTS.keys():
        parser.error(f"there is no fault {min(unknown)}")
    for kind in [options.store] if options.store else BOTH:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ratoon-faults-")))
            folder.chmod(0o755)
            address = stack.enter_context(Postgres()).url() if kind == "postgres" else str(folder / "ratoon.db")
            warm_up(kind, folder)
            for name, given in wanted.items():
                fault, count, stores = FAULTS[name]
                if kind in stores:
                    count, began = int(given or count), time.monotonic()
                    strike(fault, scene := Scene(address, folder, count, options.seed))
                    wrong += scene.tally["WRONG"]
                    print(f"{kind} {name}={count} {time.monotonic() - began:.0f} s: {dict(scene.tally)}", flush=True)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
