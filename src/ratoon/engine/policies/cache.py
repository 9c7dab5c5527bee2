"""Results shared between threads. A hit is recorded as the call's result, so a replay never depends on the cache."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any

from ratoon.engine.call import BY_NAME, DEPS, LABELS, OUTSIDE, THREAD_ID, USER, Call
from ratoon.engine.child_calls import node_named
from ratoon.engine.clock import Span, seconds
from ratoon.engine.outcome import Outcome
from ratoon.engine.outputs import reads_to_keep
from ratoon.engine.policies.code_digest import Opaque, code_digest
from ratoon.errors import NodeNotFound, UsageError
from ratoon.ledger.records import Steering
from ratoon.ledger.writes import ARGUMENTS, MESSAGES
from ratoon.state.cells import state_digest
from ratoon.values.filling import with_lasting_defaults
from ratoon.values.fingerprint import fingerprint
from ratoon.values.large import shared
from ratoon.values.packing import pack, unpack

_BRANCH = "$branch"


@dataclass(frozen=True)
class CachePolicy:
    """Reuses a node's result in other threads of the store, for `ttl` seconds or for good.

    A result is reused for the same code, input and state, which is whatever the node binds or reads. A node
    that holds something ratoon cannot see into, such as a client, needs a `key` that says what that stands for::

        node(repo.balance, cache=CachePolicy(key=tenant))

    `key` is any value that can be stored, or a function that takes what a node can and returns one.
    """

    ttl: Span | None = None
    key: Any = None

    def __post_init__(self) -> None:
        if self.ttl is not None and seconds(self.ttl, "ttl") <= 0:
            raise UsageError(f"ttl is above 0, or None to keep results for good, not {self.ttl!r}.")


class Cache:
    """One node's way to the store's cache."""

    def __init__(self, policy: CachePolicy, key_of: Callable[[Call], Any]) -> None:
        self._ttl = None if policy.ttl is None else seconds(policy.ttl, "ttl")
        self._key_of, self._has_key = key_of, policy.key is not None

    async def around(self, call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Returns a cached outcome, or else makes the attempt and notes what it reads."""
        # A call that has run before keeps to its path, and what it read then is unknown.
        key = None if call.record and call.record.children else self._key(call)
        reads = set(call.node.binds)
        try:
            with call.enclosed(call.enclosure._replace(reads=reads)):
                if key is None or (outcome := await self._recall(call, key, reads)) is None:
                    outcome = await go_on()
                    # If what the node holds has changed meanwhile, the result may rest on either.
                    if key is not None and OUTSIDE not in reads and self._key(call) == key:
                        await self._keep(call, key, reads, outcome)
                return outcome
        finally:
            call.depends_on(*reads)

    def _key(self, call: Call) -> bytes:
        node, settings = call.node, call.execution.settings
        # The runner's model is as much a part of an agent's work as its own.
        model = (settings.model or os.environ.get("RATOON_MODEL")) if node.rerun_on_resume else None
        given = settings.encoder.encode(self._key_of(call), "The cache key", call)
        setting = [self._code(call, node.source, model), settings.cache_label, call.spec.via is None]
        bound = [(key, self._digest(call, key)) for key in (*node.binds, ARGUMENTS)]
        setting += [] if call.spec.upstream is None else [fingerprint(call.spec.upstream)]
        return sha256(pack([node.name, setting, fingerprint(given), fingerprint(call.spec.input), bound])).digest()

    def _code(self, call: Call, *parts: object) -> bytes:
        try:
            return code_digest(*parts, strict=not self._has_key)
        except Opaque as what:
            raise UsageError(
                f"{call} is cached, but its result may depend on {what}, which ratoon cannot see into. Another "
                "caller could get this one's result. Say what tells them apart, as in `CachePolicy(key=tenant)`, "
                'or write `CachePolicy(key="shared")` if nothing does.'
            ) from None

    async def _recall(self, call: Call, key: bytes, reads: set[str]) -> Outcome | None:
        execution = call.execution
        if entry := await execution.committer.read(execution.store.cached, key, execution.clock.now()):
            read, output, steering, writes = unpack(entry, use_list=False)
            if all(self._digest(call, name) == digest for name, digest in read):
                reads.update(name for name, _ in read)
                execution.memory.note_reads((name for name, _ in read), call.path)
                writes, keys = call.new_scope().rewritten(writes), [name for name, _ in read if name[:1] != "$"]
                output = with_lasting_defaults(shared(output))
                return Outcome(output, steering and Steering(*steering), writes, read=reads_to_keep(call, keys))
        return None

    async def _keep(self, call: Call, key: bytes, reads: set[str], outcome: Outcome) -> None:
        execution, writes = call.execution, [write.entry() for write in outcome.writes]
        if any(name in reads and (name, "added") in execution.memory.touched for name, *_ in writes):
            return  # A hit would set a count in memory, which cannot be merged with another thread's as adding can.
        if any(name == MESSAGES for name, *_ in writes):
            reads.add(_BRANCH)
        entry = pack([[(name, self._digest(call, name)) for name in reads], outcome.output, outcome.steering, writes])
        expires = None if self._ttl is None else execution.clock.now() + self._ttl
        user = execution.turn.tags.user
        await execution.committer.submit(partial(execution.store.cache, key, call.node.name, entry, expires, user))

    def _digest(self, call: Call, key: str) -> bytes | None:
        """Of a state key, or of something else that a body has read."""
        if key == _BRANCH:
            return pack(call.start.branch)
        if key == THREAD_ID:
            return pack(call.execution.thread_id)
        if key in (USER, LABELS):
            tags = call.execution.turn.tags
            return sha256(pack(tags.user if key == USER else sorted(tags.labels.items()))).digest()
        if key == DEPS:
            return None if self._has_key else self._code(call, call.execution.settings.deps)
        if key.startswith(BY_NAME):
            with suppress(NodeNotFound):  # Then it is in the cached node's own graph.
                return self._code(call, node_named(call, key.removeprefix(BY_NAME)).source)
        return state_digest(call.cells, key)
