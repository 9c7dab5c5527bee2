"""Runs a workflow to its end with nobody there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from string import digits
from typing import Any, TypeAlias, overload

from ratoon.client.blocking import block_on
from ratoon.client.runner import R, Runner, T
from ratoon.engine.context import Async, Sync, TheirAgent, Untyped
from ratoon.engine.driver import Retry
from ratoon.engine.runnable import Runnable
from ratoon.errors import UsageError, near_misses
from ratoon.ledger.results import Question, RunResult
from ratoon.nodes.base import BaseNode, runnable_of
from ratoon.nodes.function import as_node, node
from ratoon.nodes.workflow import nodes_within
from ratoon.testing.clock import Clock
from ratoon.testing.names import names_in_reach

Script: TypeAlias = Sequence[Any] | Mapping[str, Any] | Callable[[Question], Any]


class Harness(Runner[T]):
    """A runner for tests, on a memory store and a `Clock`::

        harness = Harness(workflow, stand_ins={"charge": "receipt-1"}, answers={"Refund?": True})
        assert harness.play_sync("order 7").output == "refunded"

    `stand_ins` maps the names of nodes, at any depth, to functions or nodes that run in their place, or to their
    outputs. `answers` is a list to use in order, a dict by a question's message or its node's name, or a function
    of the question. `messages` maps topics to the values that are sent on them.
    """

    @overload
    def __init__(self: "Harness[Any]", workflow: Untyped | TheirAgent, **options: Any) -> None: ...
    @overload
    def __init__(self, workflow: BaseNode[T] | Callable[..., Async[T]], **options: Any) -> None: ...
    @overload
    def __init__(self: "Harness[R]", workflow: Callable[..., Sync[R]], **options: Any) -> None: ...
    def __init__(
        self,
        workflow: Any,
        *,
        stand_ins: Mapping[str, Any] | None = None,
        answers: Script = (),
        messages: Mapping[str, Sequence[Any]] | None = None,
        **options: Any,
    ) -> None:
        self.clock: Clock = options.pop("clock", None) or Clock()
        super().__init__(workflow, **{"store": "memory", **options, "clock": self.clock})
        if isinstance(answers, str) or not (isinstance(answers, Sequence | Mapping) or callable(answers)):
            raise UsageError(f"answers is a list, a dict or a function, not {answers!r}.")
        self._script, self._messages = answers, messages or {}
        self._stand_ins = {name: _stand_in(name, given) for name, given in (stand_ins or {}).items()}
        self._unmatched = self._stand_ins.keys() - names_in_reach(self.workflow) if self._stand_ins else set()
        self._refused: str | None = None
        self._configure(substitute=self._substitute, cache_label=repr(sorted(self._stand_ins)))

    def _substitute(self, real: Runnable) -> Runnable:
        if real.name in self._stand_ins:
            self._unmatched.discard(real.name)
            return self._stand_ins[real.name]
        for name in get_close_matches(real.name, self._unmatched) if self._unmatched else ():
            if name.rstrip(digits) != real.name.rstrip(digits):  # Numbered nodes are alike on purpose.
                self._refused = (
                    f"The stand-in for {name!r} matched no node. Did you mean {real.name!r}? That node was not run. "
                    "If they are two nodes, give it a stand-in too, which may be the node itself."
                )
                raise UsageError(self._refused)
        return real

    async def play(self, node_input: Any = None, **options: Any) -> RunResult[T]:
        """`run`, and then whatever it takes to go on: answers from the script, messages, or the passing of time.

        It returns a paused result when none of those is left.
        """
        thread_id = await self.submit(node_input, **options)
        await self._send_messages(thread_id)
        return await self.play_on(thread_id)

    async def _send_messages(self, thread_id: str) -> None:
        for topic, values in self._messages.items():
            for value in values:
                await self.send(thread_id, topic, value)

    def play_sync(self, node_input: Any = None, **options: Any) -> RunResult[T]:
        return block_on(self.play(node_input, **options))

    async def play_on(self, thread_id: str, *, retry: Retry | None = None) -> RunResult[T]:
        """The same from where a thread stands. `retry` is as for `resume`."""
        result = await self.resume(thread_id, retry=retry)
        while result.status == "paused":
            if answers := await self._next_answers(thread_id, result.questions):
                result = await self.resume(thread_id, answers)
            elif result.wake_at is not None:
                self.clock.advance_to(result.wake_at.timestamp() + 1e-6)
                result = await self.resume(thread_id)
            else:
                break
        await self._check_stand_ins(thread_id)
        return result

    async def _next_answers(self, thread_id: str, questions: list[Question]) -> dict[str, Any]:
        script = self._script
        if callable(script):
            return {question.id: script(question) for question in questions}
        if isinstance(script, Mapping):
            keys = {q.id: (q.message or "", q.path, q.path.rpartition("/")[2].partition("@")[0]) for q in questions}
            return {id_: script[key] for id_, own in keys.items() for key in reversed(own) if key in script}
        calls = (await self._load(thread_id, all_turns=True)).history.calls.values()
        used = sum(1 for call in calls if call.asked and call.output is not None and not call.steering)
        return {question.id: answer for question, answer in zip(questions, script[used:], strict=False)}

    async def _check_stand_ins(self, thread_id: str) -> None:
        """For a refusal that a node has caught, and a near miss of a node that this run did not reach."""
        if self._refused:
            raise UsageError(self._refused)
        known = {each.name for each in nodes_within(self.workflow)}
        if self._stand_ins.keys() - known:
            known |= {call.name for call in (await self._load(thread_id, all_turns=True)).history.calls.values()}
        for name in self._stand_ins.keys() - known:
            if "Did you mean" in (hint := near_misses(name, known - self._stand_ins.keys())):
                raise UsageError(f"The stand-in for {name!r} matched no node. {hint}")


def _stand_in(name: str, given: Any) -> Runnable:
    if isinstance(given, BaseNode) or callable(given):
        # It need not look at what the real node is given.
        return replace(runnable_of(node(as_node(given), name=name)), takes_input=True)

    async def fixed(node_input: Any) -> Any:
        return given

    return runnable_of(node(fixed, name=name))
