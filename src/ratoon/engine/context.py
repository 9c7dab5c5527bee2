"""`ctx`: all that a node can do besides return."""

import datetime as dt
import sys
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Generic, ParamSpec, Protocol, TypeAlias, TypedDict, Unpack, get_args, get_origin, overload
from zlib import crc32

from typing_extensions import TypeVar

from ratoon.engine.awaiting import Pending, must_be_awaited
from ratoon.engine.call import DEPS, LABELS, OUTSIDE, THREAD_ID, USER, Call
from ratoon.engine.child_calls import check_may_call, run_built_in, run_node
from ratoon.engine.clock import Span, seconds
from ratoon.engine.outputs import emit, request, set_route
from ratoon.engine.provenance import references_to
from ratoon.engine.question_place import place_in_code
from ratoon.engine.questions import Ask, resume_inputs
from ratoon.engine.results import Event, NodeOutput, RequestInput
from ratoon.engine.runnable import Runnable
from ratoon.engine.waits import NEW_UUID, NOW, Receiver, sleep
from ratoon.errors import UsageError
from ratoon.graph.targets import Routes
from ratoon.ledger.events import LiveKind
from ratoon.ledger.recorded import ASK
from ratoon.ledger.results import Usage
from ratoon.values.answers import converter
from ratoon.values.codec import decode
from ratoon.values.conversion import Unfit
from ratoon.values.packing import pack

T = TypeVar("T")
P = ParamSpec("P")
S = TypeVar("S", default=object)
U = TypeVar("U", default=Any)
V = TypeVar("V", default=Any)
Out = TypeVar("Out", covariant=True, default=Any)
In = TypeVar("In", contravariant=True, default=Any)
Deps = TypeVar("Deps", covariant=True, default=Any)
_NO_DEFAULT: Any = object()


class Node(Generic[Out, In]):
    """What a type checker knows of a node: its output and its input."""


class _First(Hashable, Protocol[Out, In]):
    """A type checker finds a parameter by its place, so each usual place of `node_input` has a protocol.

    Where `__call__` is a protocol's only member, mypy takes every function to fit it once one has. Hence `Hashable`.
    """

    def __call__(self, node_input: In, *args: Any, **kwargs: Any) -> Out: ...


class _Second(Hashable, Protocol[Out, In]):
    def __call__(self, first: Any, /, node_input: In, *args: Any, **kwargs: Any) -> Out: ...


class _Third(Hashable, Protocol[Out, In]):
    def __call__(self, first: Any, second: Any, /, node_input: In, *args: Any, **kwargs: Any) -> Out: ...


class _Items(Protocol[Out]):
    """Any collection is converted to the list that a child takes. Text is not, and its `__contains__` differs."""

    def __iter__(self) -> Iterator[Out]: ...
    def __contains__(self, item: object, /) -> bool: ...


class TheirAgent(Protocol):
    """An agent of pydantic-ai, which is a node as it is."""

    def run_stream(self, *args: Any, **kwargs: Any) -> Any: ...


# mypy infers nothing from a union that an argument fits in two ways. `Sync` and `Unchecked` use that to keep the
# overloads apart: where two match, an `Any` anywhere in the child's signature makes its output `Any`.
# An input of type `U | V` uses it too, so that only the child decides what the input must be.
_Wrapped: TypeAlias = Event | NodeOutput | RequestInput
Async: TypeAlias = Awaitable[T | _Wrapped]
Sync: TypeAlias = T | _Wrapped | Awaitable[T | _Wrapped]
"""What a function that is not async returns."""
Untyped: TypeAlias = Callable[..., _Wrapped | Awaitable[_Wrapped | None] | Iterator[Any] | AsyncIterator[Any] | None]
"""Functions whose annotation does not say what their output is."""
Takes: TypeAlias = _First[T, U] | _Second[T, U] | _Third[T, U]
"""Functions that return `T` and whose `node_input` is a `U`."""
Unchecked: TypeAlias = Callable[P, T] | Takes[T, S]
"""All other functions that return `T`."""
_Data: TypeAlias = Mapping[Any, Any] | None
"""It may stand for a model, fill parameters or leave them their defaults, so it fits every child."""


class CallOptions(TypedDict, total=False):
    use_as_output: bool
    run_id: str | None
    use_sub_branch: bool
    override_branch: str | None
    isolated: bool


class Context(Generic[Deps]):
    """A node gets one through a parameter that is named `ctx` or annotated `Context`, or `Context[MyDeps]`."""

    __slots__ = ("_call", "_resume_inputs")

    def __init__(self, call: Call) -> None:
        self._call = call
        self._resume_inputs: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<Context of {self._call}>"

    @property
    def state(self) -> MutableMapping[str, Any]:
        """The state, as a mapping. Assigning to a key is a write, which counts once the node finishes."""
        return self._call.open_scope()

    @property
    def node_path(self) -> str:
        """Such as `review@1/supervise@1/reviewer@2`."""
        return self._call.path

    @property
    def run_id(self) -> str:
        """What follows the last `@` of the path."""
        return str(self._call.start.run_id)

    @property
    def branch(self) -> str | None:
        """The label that says whose events these are. None at the root."""
        return self._call.start.branch

    @property
    def thread_id(self) -> str:
        self._call.depends_on(THREAD_ID)
        return self._call.execution.thread_id

    @property
    def invocation_id(self) -> str:
        """The same for all calls of one turn, across pauses, and different for every other turn."""
        self._call.depends_on(OUTSIDE)
        return self._call.execution.turn.invocation_id

    @property
    def deps(self) -> Deps:
        """The runner's `deps=`, such as a database pool. It is never stored."""
        self._call.depends_on(DEPS)
        return self._call.execution.settings.deps  # type: ignore[no-any-return]

    @property
    def user(self) -> str | None:
        """Whose thread this is."""
        self._call.depends_on(USER)
        return self._call.execution.turn.tags.user

    @property
    def labels(self) -> Mapping[str, str]:
        self._call.depends_on(LABELS)
        return MappingProxyType(self._call.execution.turn.tags.labels)

    @property
    def attempt_count(self) -> int:
        """1 at first, and one more for each retry."""
        self._call.draft.note_repeat_known()
        return self._call.attempt.number

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this call, crashes included, and different for every other call."""
        self._call.depends_on(OUTSIDE)
        return self._call.key_to_act_on()

    @property
    def resume_inputs(self) -> dict[str, Any]:
        """The answers to this node's `RequestInput`s, by interrupt id."""
        if self._resume_inputs is None:
            self._call.draft.note_repeat_known()
            self._resume_inputs = resume_inputs(self._call.record)
        return self._resume_inputs

    @property
    def route(self) -> Routes | None:
        """The route that the node takes when it finishes. Assign to it, or return `Event(route=...)`."""
        routes = self._call.draft.steering and self._call.draft.steering.routes
        return None if not routes else routes[0] if len(routes) == 1 else list(routes)

    @route.setter
    def route(self, route: Routes | None) -> None:
        set_route(self._call, route)

    @property
    def model(self) -> Any:
        """The runner's `model=`."""
        return self._call.execution.settings.model

    @property
    def has_listener(self) -> bool:
        """Whether somebody streams this run, so that tokens are worth emitting."""
        return self._call.execution.has_listener

    def is_within(self, branch: str | None) -> bool:
        """Whether that branch is this call's own, or one of its ancestors."""
        mine = self.branch
        if branch is None or branch == mine:
            return True
        if mine is None or not mine.startswith(branch + "."):
            return False
        # The dot may be part of a run id: `fetch@example` is no ancestor of `fetch@example.com`.
        for call in (self._call, *self._call.ancestors()):
            own, run_id = call.start.branch or "", str(call.start.run_id)
            if own.endswith(f"@{run_id}") and mine.startswith(own) and 0 < len(own) - len(branch) <= len(run_id):
                return False
        return True

    @property
    def is_traced(self) -> bool:
        """Whether this call has an OpenTelemetry span, which is then the current one."""
        return self._call.execution.tracer is not None

    def emit(self, name: str, data: Any = None) -> None:
        """Records a custom event. Listeners get it while the node is still running."""
        emit(self._call, "custom", name, data)

    def emit_token(self, text: str) -> None:
        """Passes a piece of text to whoever listens now. It is not stored."""
        emit_live(self, "token", text)

    def record_usage(self, usage: Usage, model: str | None = None) -> None:
        """Adds to `RunResult.usage`."""
        call = self._call
        call.execution.on_loop(call.execution.spend, call.id, usage, model)

    @overload
    async def run_node(
        self, node: str | Untyped | TheirAgent | Runnable, node_input: Any = None, **options: Unpack[CallOptions]
    ) -> Any: ...
    @overload
    async def run_node(
        self,
        node: Node[T, U | V] | Takes[Async[T], U | V],
        node_input: U | V | _Data = None,
        **options: Unpack[CallOptions],
    ) -> T: ...
    @overload
    async def run_node(
        self,
        node: Node[T, list[U]] | Takes[Async[T], list[U]],
        node_input: _Items[U | _Data],
        **options: Unpack[CallOptions],
    ) -> T: ...
    @overload
    async def run_node(
        self, node: Unchecked[P, Async[T], S], node_input: Any = None, **options: Unpack[CallOptions]
    ) -> T: ...
    @overload
    async def run_node(
        self, node: Takes[Sync[T], U | V], node_input: U | V | _Data = None, **options: Unpack[CallOptions]
    ) -> T: ...
    @overload
    async def run_node(
        self, node: Takes[Sync[T], list[U]], node_input: _Items[U | _Data], **options: Unpack[CallOptions]
    ) -> T: ...
    @overload
    async def run_node(
        self, node: Unchecked[P, Sync[T], S], node_input: Any = None, **options: Unpack[CallOptions]
    ) -> T: ...
    def run_node(
        self,
        node: Any,
        node_input: Any = None,
        *,
        use_as_output: bool = False,
        run_id: str | None = None,
        use_sub_branch: bool = False,
        override_branch: str | None = None,
        isolated: bool = False,
    ) -> Any:
        """Calls a node, a function, or the node of that name in this graph, and returns its output.

        A call that has finished before returns its recorded output without running. `use_as_output` makes
        the child's output, route and gotos this node's own. `run_id` names the call in its path.
        `isolated` keeps its writes from this node's state::

            notes = await asyncio.gather(*(ctx.run_node(review, clause) for clause in clauses))
        """
        references, parent, called_in = references_to(node), self._call, sys._getframe(1)
        running = run_node(
            parent, node, node_input, references, called_in, run_id, override_branch, use_sub_branch, use_as_output,
            isolated,
        )  # fmt: skip
        return Pending(running, parent, called_in)

    @overload
    async def ask(
        self,
        message: str,
        *,
        payload: Any = None,
        response_schema: type[T],
        timeout: Span | None = None,
        default: T = ...,
        to: str | None = None,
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
        to: str | None = None,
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
        to: str | None = None,
    ) -> Any:
        """Pauses until the question is answered, and returns the answer.

        `response_schema` is a type or a JSON Schema that the answer must fit. After `timeout` the question
        closes with `default` or, without one, raises `NodeTimeoutError`. `to` is the role that may answer::

            if await ctx.ask("Refund this order?", payload=order, response_schema=bool): ...
        """
        call = self._call
        check_may_call(call, "ask")
        if response_schema is bool and default is not _NO_DEFAULT and not isinstance(default, bool | None):
            raise UsageError(f"{call} asks for a bool, but its default is {default!r}. Write True, False or None.")
        question = Ask(request(call, [message, payload], response_schema, to), None, *self._limit(timeout, default))
        place = place_in_code()
        while True:
            answer = decode(
                blob := await run_built_in(call, Runnable(ASK, question), question.request.shown, held=place)
            )
            if response_schema is None or isinstance(response_schema, dict) or blob == question.default:
                return answer
            try:
                return (
                    answer if type(answer) is response_schema else converter(response_schema).returned(answer, payload)
                )
            except Unfit as error:  # The type has changed, or was not loaded when the answer was checked.
                question = replace(question, changed=f"The last answer does not fit: {error}.")

    @must_be_awaited
    async def patched(self, name: str) -> bool:
        """Lets a deploy add or drop a step. False in a call that had passed this point before, and recorded::

        if await ctx.patched("fraud-check"):
            await ctx.run_node(check_fraud, order)
        """
        if not isinstance(name, str) or not name:
            raise UsageError(f"The name of a patch is text, but {self._call} gives {name!r}.")
        self._call.depends_on(OUTSIDE)
        return await self._call.open_children().patched(name)

    @must_be_awaited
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
        await run_built_in(call, sleep(length), seen=crc32(repr(duration).encode()))

    @must_be_awaited
    async def receive(self, topic: str, timeout: Span | None = None, *, default: Any = _NO_DEFAULT) -> Any:
        """The next message that `runner.send` left on this topic. Without one, the thread pauses until it comes.

        After `timeout` it returns `default` or, without one, raises `NodeTimeoutError`.
        """
        check_may_call(self._call, "receive")
        receiver = Receiver(topic, *self._limit(timeout, default))
        node = Runnable("$receive", receiver.receive)
        return decode(await run_built_in(self._call, node, self._topic(topic), receiver=receiver))

    @must_be_awaited
    async def poll(self, topic: str) -> list[Any]:
        """All the messages that have arrived on this topic, without waiting for any."""
        node = Runnable("$poll", (receiver := Receiver(topic)).poll)
        return decode(await run_built_in(self._call, node, self._topic(topic), receiver=receiver))  # type: ignore[no-any-return]

    @must_be_awaited
    async def now(self) -> dt.datetime:
        """The time in UTC. It is recorded, so a replay gets the same."""
        return decode(await run_built_in(self._call, NOW))  # type: ignore[no-any-return]

    @must_be_awaited
    async def uuid(self) -> uuid.UUID:
        """A random UUID. It is recorded, so a replay gets the same."""
        return decode(await run_built_in(self._call, NEW_UUID))  # type: ignore[no-any-return]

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


def is_context(hint: Any) -> bool:
    """Whether an annotation is `Context`, with or without its type of deps, or `| None`."""
    if get_args(hint)[1:] == (type(None),):
        hint = get_args(hint)[0]
    return (get_origin(hint) or hint) is Context


def emit_live(ctx: Context, kind: LiveKind, text: str) -> None:
    call = ctx._call
    if ctx.has_listener and not call.stopped:
        call.execution.on_loop(call.execution.send_token, call.path, ctx.branch, call.node.name, text, kind)


def call_of(ctx: Context) -> Call:
    """For ratoon's own nodes."""
    return ctx._call
