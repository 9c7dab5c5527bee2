"""`ctx`: all that a node can do besides return."""

import datetime as dt
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, MutableMapping
from dataclasses import replace
from time import time
from typing import TYPE_CHECKING, Any, TypeVar, overload
from zlib import crc32

from ratoon.engine.awaiting import must_be_awaited
from ratoon.engine.call import BY_NAME, THREAD_ID, Call, Runnable
from ratoon.engine.child_calls import check_may_call, checked_run_id, child_of, named, run_child
from ratoon.engine.clock import Span, seconds
from ratoon.engine.outputs import emit, request, set_route
from ratoon.engine.questions import Ask, resume_inputs
from ratoon.engine.replay import ASK
from ratoon.engine.waits import Now, Poll, Receive, Sleep, Uuid, call_built_in
from ratoon.errors import UsageError
from ratoon.graph.targets import Event, NodeOutput, RequestInput, Routes
from ratoon.ledger import records as r
from ratoon.ledger.results import Usage
from ratoon.values.answers import converter
from ratoon.values.codec import NONE, decode, pack
from ratoon.values.conversion import Unfit

if TYPE_CHECKING:
    from ratoon.nodes.base import BaseNode

T = TypeVar("T")
Wrapped = Event | NodeOutput | RequestInput
Untyped = Callable[..., Wrapped | Awaitable[Wrapped] | Iterator[Any] | AsyncIterator[Any]]
"""Functions whose annotation does not say what their output is."""


_NO_DEFAULT: Any = object()


class Context:
    """A node gets one through a parameter that is named `ctx` or annotated `Context`."""

    __slots__ = ("_call", "_resume_inputs")

    def __init__(self, call: Call) -> None:
        self._call = call
        self._resume_inputs: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<Context of {self._call}>"

    @property
    def state(self) -> MutableMapping[str, Any]:
        """The state, as a mapping. Assigning to a key is a write, which counts once the node finishes."""
        return self._call.state()

    @property
    def node_path(self) -> str:
        """Such as `review@1/supervise@1/reviewer@2`."""
        return self._call.path

    @property
    def run_id(self) -> str:
        """What follows the last `@` of the path."""
        return str(self._call.run_id)

    @property
    def branch(self) -> str | None:
        """The label that says whose events these are. None at the root."""
        return self._call.branch

    @property
    def thread_id(self) -> str:
        self._call.depends_on_outside(THREAD_ID)
        return self._call.thread_id

    @property
    def attempt_count(self) -> int:
        """1 at first, and one more for each retry."""
        return self._call.attempt

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this call, crashes included, and different for every other call."""
        self._call.depends_on_outside()
        return self._call.key

    @property
    def resume_inputs(self) -> dict[str, Any]:
        """The answers to this node's `RequestInput`s, by interrupt id."""
        if self._resume_inputs is None:
            self._resume_inputs = resume_inputs(self._call.past)
        return self._resume_inputs

    @property
    def route(self) -> Routes | None:
        """The route that the node takes when it finishes. Assign to it, or return `Event(route=...)`."""
        routes = self._call.steering and self._call.steering.routes
        return None if not routes else routes[0] if len(routes) == 1 else list(routes)

    @route.setter
    def route(self, route: Routes | None) -> None:
        set_route(self._call, route)

    @property
    def model(self) -> Any:
        """The runner's `model=`."""
        return self._call.execution.model

    @property
    def has_listener(self) -> bool:
        """Whether somebody streams this run, so that tokens are worth emitting."""
        return self._call.execution.has_listener

    def is_within(self, branch: str | None) -> bool:
        """Whether that branch is this call's own, or one of its ancestors."""
        return self._call.is_within(branch)

    @property
    def is_traced(self) -> bool:
        """Whether this call has an OpenTelemetry span, which is then the current one."""
        return self._call.execution.tracer is not None

    def emit(self, name: str, data: Any = None) -> None:
        """Records a custom event. Listeners get it while the node is still running."""
        emit(self._call, "custom", name, data)

    def emit_token(self, text: str) -> None:
        """Passes a piece of text to whoever listens now. It is not stored."""
        if self.has_listener:
            self._call.execution.on_loop(self._call.execution.token, self._call, text)

    def record_usage(self, usage: Usage, model: str | None = None) -> None:
        """Adds to `RunResult.usage`."""
        call = self._call
        record = (r.USAGE, time(), call.id, usage.requests, usage.input_tokens, usage.output_tokens, model)
        call.execution.on_loop(call.execution.spend, record, usage)

    @overload
    async def run_node(
        self,
        node: "BaseNode[T]",
        node_input: Any = None,
        *,
        use_as_output: bool = False,
        run_id: str | None = None,
        use_sub_branch: bool = False,
        override_branch: str | None = None,
    ) -> T: ...
    @overload
    async def run_node(
        self,
        node: str | Untyped,
        node_input: Any = None,
        *,
        use_as_output: bool = False,
        run_id: str | None = None,
        use_sub_branch: bool = False,
        override_branch: str | None = None,
    ) -> Any: ...
    @overload
    async def run_node(
        self,
        node: Callable[..., Awaitable[T]],
        node_input: Any = None,
        *,
        use_as_output: bool = False,
        run_id: str | None = None,
        use_sub_branch: bool = False,
        override_branch: str | None = None,
    ) -> T: ...
    @overload
    async def run_node(
        self,
        node: Callable[..., T],
        node_input: Any = None,
        *,
        use_as_output: bool = False,
        run_id: str | None = None,
        use_sub_branch: bool = False,
        override_branch: str | None = None,
    ) -> T: ...
    async def run_node(
        self,
        node: Any,
        node_input: Any = None,
        *,
        use_as_output: bool = False,
        run_id: str | None = None,
        use_sub_branch: bool = False,
        override_branch: str | None = None,
    ) -> Any:
        """Calls a node, a function, or the node of that name in this graph, and returns its output.

        A call that has finished before returns its recorded output without running. `use_as_output` makes
        the child's output, route and gotos this node's own. `run_id` names the call in its path::

            notes = await asyncio.gather(*(ctx.run_node(review, clause) for clause in clauses))
        """
        parent = self._call
        if not parent.node.rerun_on_resume or parent.requests:
            check_may_call(parent, "run_node")
        if isinstance(node, str):
            parent.depends_on_outside(BY_NAME + node)
            node = named(parent, node)
        elif not isinstance(node, Runnable):
            node = parent.execution.as_node(node)
        call = child_of(parent, node, node_input)
        if run_id is not None:
            call.run_id = checked_run_id(parent, run_id)
        if override_branch is not None:
            if not isinstance(override_branch, str):
                raise UsageError(f"override_branch is text, but {parent} gives {override_branch!r}.")
            call.branch = override_branch
        if use_sub_branch:
            call.sub_branch = True
        return decode((await run_child(call, use_as_output)).output or NONE)

    @overload
    async def ask(
        self,
        message: str,
        *,
        payload: Any = None,
        response_schema: type[T],
        timeout: Span | None = None,
        default: T = ...,
    ) -> T: ...
    @overload
    async def ask(
        self,
        message: str,
        *,
        payload: Any = None,
        response_schema: Any = None,
        timeout: Span | None = None,
        default: Any = ...,
    ) -> Any: ...
    @must_be_awaited
    async def ask(
        self,
        message: str,
        *,
        payload: Any = None,
        response_schema: Any = None,
        timeout: Span | None = None,
        default: Any = _NO_DEFAULT,
    ) -> Any:
        """Pauses until the question is answered, and returns the answer.

        `response_schema` is a type or a JSON Schema that the answer must fit. After `timeout` the question
        closes with `default` or, without one, raises `NodeTimeoutError`::

            if await ctx.ask("Refund this order?", payload=order, response_schema=bool): ...
        """
        call = self._call
        check_may_call(call, "ask")
        question = Ask(ASK, request(call, [message, payload], response_schema), None, *self._limit(timeout, default))
        while True:
            answer = decode(blob := await call_built_in(call, question, question.request.shown))
            if response_schema is None or isinstance(response_schema, dict) or blob == question.default:
                return answer
            try:
                return (
                    answer if type(answer) is response_schema else converter(response_schema).returned(answer, payload)
                )
            except Unfit as error:  # The type has changed, or was not loaded when the answer was checked.
                question = replace(question, changed=f"The last answer does not fit: {error}.")

    async def sleep(self, duration: Span | dt.datetime) -> None:
        """Waits for so long, or until that time. The deadline is recorded, so a resume waits only for what is left."""
        call = self._call
        check_may_call(call, "sleep")
        if not isinstance(duration, dt.datetime):
            length = seconds(duration, "What ctx.sleep takes, besides a datetime,")
        elif duration.utcoffset() is None:
            raise UsageError(f"{call} sleeps until {duration}, which has no time zone. Give it one, such as UTC.")
        else:
            length = duration.timestamp() - call.execution.clock.now()
        await call_built_in(call, Sleep(length), seen=crc32(repr(duration).encode()))

    @must_be_awaited
    async def receive(self, topic: str, timeout: Span | None = None, *, default: Any = _NO_DEFAULT) -> Any:
        """The next message that `runner.send` left on this topic. Without one, the thread pauses until it comes.

        After `timeout` it returns `default` or, without one, raises `NodeTimeoutError`.
        """
        check_may_call(self._call, "receive")
        node = Receive(topic, *self._limit(timeout, default))
        return decode(await call_built_in(self._call, node, self._topic(topic)))

    async def poll(self, topic: str) -> list[Any]:
        """All the messages that have arrived on this topic, without waiting for any."""
        return decode(await call_built_in(self._call, Poll(), self._topic(topic)))  # type: ignore[no-any-return]

    async def now(self) -> dt.datetime:
        """The time in UTC. It is recorded, so a replay gets the same."""
        return decode(await call_built_in(self._call, Now()))  # type: ignore[no-any-return]

    async def uuid(self) -> uuid.UUID:
        """A random UUID. It is recorded, so a replay gets the same."""
        self._call.depends_on_outside()
        return decode(await call_built_in(self._call, Uuid()))  # type: ignore[no-any-return]

    def _limit(self, timeout: Span | None, default: Any) -> tuple[float | None, bytes | None]:
        if timeout is None and default is not _NO_DEFAULT:
            raise UsageError(f"{self._call} gives a default without a timeout, so it would never be used.")
        blob = (
            None if default is _NO_DEFAULT else self._call.execution.encoder.encode(default, "The default", self._call)
        )
        return None if timeout is None else seconds(timeout, "timeout"), blob

    def _topic(self, topic: str) -> bytes:
        if not isinstance(topic, str) or not topic:
            raise UsageError(f"A topic is text, but {self._call} gives {topic!r}.")
        return pack(topic)


def call_of(ctx: Context) -> Call:
    """For ratoon's own nodes."""
    return ctx._call
