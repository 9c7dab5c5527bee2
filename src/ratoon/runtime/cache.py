"""Results shared between threads. A hit is recorded as the call's result, so a replay never depends on the cache."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

from ratoon.core.code import code_digest
from ratoon.core.errors import UsageError
from ratoon.core.fingerprint import fingerprint
from ratoon.core.records import Steering
from ratoon.core.state import EVERY_KEY, MESSAGES, Write, public_keys
from ratoon.core.values import decode, encode, pack, unpack
from ratoon.runtime.call import OUTSIDE, Call
from ratoon.runtime.clock import Span, seconds


@dataclass(frozen=True)
class CachePolicy:
    """Reuses a node's result in other threads of the store, for `ttl` seconds or for good.

    A result is reused for the same code, input and state, which is whatever the node binds or reads.
    """

    ttl: Span | None = None

    def __post_init__(self) -> None:
        if self.ttl is not None and seconds(self.ttl, "ttl") <= 0:
            raise UsageError(f"ttl is above 0, or None to keep results for good, not {self.ttl!r}.")


class Cache:
    def __init__(self, policy: CachePolicy) -> None:
        self._ttl = None if policy.ttl is None else seconds(policy.ttl, "ttl")
        self._code = b""

    async def around(self, call: Call, attempt: Callable[[Call], Awaitable[None]]) -> None:
        """Gives the call a cached result, or else makes the attempt and notes what it reads."""
        # A call that has run before keeps to its path, and what it read then is unknown.
        key = None if call.past and call.past.children else self._key(call)
        outer, reads = call.reads, set(call.node.binds)
        call.reads = reads
        try:
            if key is None or not await self._recall(call, key, reads):
                await attempt(call)
                if key is not None and OUTSIDE not in reads:
                    await self._keep(call, key, reads)
        finally:
            call.reads = outer
            if outer is not None:
                outer |= reads

    def _key(self, call: Call) -> bytes:
        node = call.node
        self._code = self._code or code_digest(node)
        setting = [_model_name(call), call.execution.program.cache_label, call.via is None]
        bound = [(key, _digest(call, key)) for key in node.binds]
        return sha256(pack([self._code, node.name, setting, fingerprint(call.input), bound])).digest()

    async def _recall(self, call: Call, key: bytes, reads: set[str]) -> bool:
        committer = call.execution.journal.committer
        if entry := await committer.read(committer.store.cached, key, call.execution.clock.now()):
            read, output, steering, writes = unpack(entry, use_list=False)
            if all(_digest(call, name) == digest for name, digest in read):
                reads.update(name for name, _ in read)
                for name, blob in writes:
                    call.state()[name] = decode(blob)
                call.output, call.steering = output, steering and Steering(*steering)
                call.writes = call.state().writes()
                return True
        return False

    async def _keep(self, call: Call, key: bytes, reads: set[str]) -> None:
        writes = [(write.key, write.blob) for write in call.writes]
        if any(name == MESSAGES for name, _ in writes):
            reads.add(_BRANCH)
        entry = pack([[(name, _digest(call, name)) for name in reads], call.output, call.steering, writes])
        committer, clock = call.execution.journal.committer, call.execution.clock
        expires = None if self._ttl is None else clock.now() + self._ttl
        await committer.submit(partial(committer.store.cache, key, call.node.name, entry, expires))


_BRANCH = "$branch"


def _model_name(call: Call) -> str:
    """The runner's model is as much a part of an agent's work as its own."""
    model = call.execution.model or os.environ.get("RATOON_MODEL")
    return str(getattr(model, "model_id", model)) if call.node.rerun_on_resume else ""


def _digest(call: Call, key: str) -> bytes | None:
    if key == _BRANCH:
        return pack(call.branch)
    if key == EVERY_KEY:
        return sha256(pack([(name, _digest(call, name)) for name in public_keys(call.cells)])).digest()
    if (cell := call.cells.get(key)) is None:
        return None
    return fingerprint(cell.blob if isinstance(cell, Write) else encode(cell.value))
