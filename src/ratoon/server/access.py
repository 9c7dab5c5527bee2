"""Who may do what. An admin may do all, and a user only what this file allows.

A route that is not in `_OPEN_TO_USERS` is closed to users. The routes that are get a service which has only the user's
own threads. The one way past that is `addressed`, for questions that are addressed to the user's roles.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from starlette.routing import compile_path

from ratoon.client.own_threads import own_threads
from ratoon.client.runner import Runner
from ratoon.client.service import ThreadService
from ratoon.client.shown_state import by_key_name, with_shown_state
from ratoon.engine.inputs import checked_id
from ratoon.engine.outputs import is_role
from ratoon.errors import NodeNotFound, NotAllowed, RatoonError, ThreadNotFound, UsageError, near_misses
from ratoon.ledger.recorded import Recorded
from ratoon.nodes.base import BaseNode
from ratoon.server import redaction, shapes
from ratoon.values.fingerprint import brief
from ratoon.values.json.outward import jsonable

T = TypeVar("T")
SCOPE_KEY = "ratoon.access"

_OPEN_TO_USERS: dict[str, Literal["anybody", "owner", "owner, unless a queued call", "owner or addressee"]] = {
    "GET /api/openapi.json": "anybody",
    "GET /api/me": "anybody",
    "GET /api/workflows": "anybody",
    "GET /api/threads": "anybody",
    "GET /api/inbox": "anybody",
    "GET /api/inbox/count": "anybody",
    "POST /api/threads": "anybody",
    "POST /api/agui": "anybody",
    "POST /api/agui/{workflow}": "anybody",
    "GET /api/threads/{id}": "owner",
    "GET /api/threads/{id}/summary": "owner",
    "GET /api/threads/{id}/messages": "owner",
    "GET /api/threads/{id}/chat": "owner",
    "GET /api/threads/{id}/history": "owner",
    "GET /api/threads/{id}/calls": "owner",
    "GET /api/threads/{id}/calls/{call}": "owner",
    "GET /api/threads/{id}/calls/{call}/exchange": "owner",
    "GET /api/threads/{id}/events": "owner",
    "POST /api/threads/{id}/send": "owner",
    # Its caller would send a queued call off again, or go on as if it had failed.
    "POST /api/threads/{id}/cancel": "owner, unless a queued call",
    "POST /api/threads/{id}/resume": "owner, unless a queued call",
    "DELETE /api/threads/{id}": "owner, unless a queued call",
    "GET /api/threads/{id}/questions/{question}": "owner or addressee",
    "POST /api/threads/{id}/answers": "owner or addressee",
    # Not fork: it keeps a payment or an approval, and does again what that was for.
}
_ROUTES = [(route.split()[0], compile_path(route.split()[1])[0], rule) for route, rule in _OPEN_TO_USERS.items()]
_ABOUT_A_THREAD = re.compile(r"/api/threads/([^/]+)")
_MADE_BY_RATOON = re.compile(r"[0-9a-f]{24}|call-[0-9a-f]{32}|.*-\d{8}T\d{6}Z", re.DOTALL)
"""The ids for a request id, a queued call and a schedule's tick. Whoever took one first would get that work."""


@dataclass(frozen=True)
class User:
    """Somebody who is signed in. They may answer the questions that are addressed to their `roles`."""

    id: str
    roles: Collection[str] = ()
    is_admin: bool = False

    def __post_init__(self) -> None:
        checked_id("user's id", self.id)
        if isinstance(self.roles, str) or not all(map(is_role, roles := tuple(self.roles))):
            raise UsageError(f'roles is a list of names, such as ["managers"], not {brief(self.roles)}.')
        if type(self.is_admin) is not bool:
            raise UsageError(f"is_admin is True or False, not {brief(self.is_admin)}.")
        object.__setattr__(self, "roles", roles)


class Opened(NamedTuple):
    """What the app lets its users write, and start."""

    state: frozenset[str]
    topics: frozenset[str]
    workflows: tuple[str, ...]


class Access:
    """Owns what one request may do and see. Without a `user` it has the server's token."""

    def __init__(self, user: User | None, service: ThreadService, opened: Opened) -> None:
        self.id = user.id if user else None
        self.roles = user.roles if user else ()
        self.is_admin = user is None or user.is_admin
        self.everybodys, self.opened = service, opened
        self.service = own_threads(service, user.id) if user and not user.is_admin else service

    async def admit(self, method: str, path: str) -> None:
        """Every request passes this before its route is looked for."""
        if self.is_admin:
            return
        rule = next((rule for verb, pattern, rule in _ROUTES if verb == method and pattern.match(path)), None)
        if rule != "owner or addressee" and (about := _ABOUT_A_THREAD.match(path)):
            thread = await self.service.info(thread_id_in(about[1]))
            if rule == "owner, unless a queued call" and thread.head.caller:
                raise NotAllowed("This thread runs one call of another. Do that to the thread that called it.")
        if rule is None:
            raise NotAllowed("Only an admin may do this.")

    async def has(self, thread_id: str) -> bool:
        """Whether the whole thread is open to them, and not only some of its questions."""
        if not self.is_admin:
            with suppress(ThreadNotFound):
                return bool(await self.service.info(thread_id))
        return self.is_admin

    async def turn_options(self, thread_id: str | None, asked: shapes.TurnOptions) -> dict[str, Any]:
        """Those to submit a turn with. A new thread belongs to whoever is signed in, unless an admin says otherwise."""
        options, exists = asked.model_dump(include=set(shapes.TurnOptions.model_fields)), False
        if self.id is not None and thread_id is not None:
            with suppress(ThreadNotFound):
                exists = bool(await self.everybodys.info(thread_id))
        if self.is_admin:
            return options if exists or asked.user is not None else options | {"user": self.id}
        if thread_id is not None and exists:
            await self.service.info(thread_id)
        elif thread_id is not None and _MADE_BY_RATOON.fullmatch(thread_id):
            raise UsageError(f"ratoon keeps ids like {thread_id!r} for itself. Use another, such as a UUID.")
        if asked.user not in (None, self.id) or asked.labels or asked.priority is not None:
            raise NotAllowed("Only an admin may set `user`, `labels` or `priority`.")
        return options | {"user": self.id}

    def may_start(self, workflow: str) -> bool:
        return self.is_admin or workflow in self.opened.workflows

    def runner_to_start(self, workflow: str | None) -> Runner:
        """A nightly job, or a workflow that a node calls once a manager has agreed, is not for users to start."""
        if self.is_admin:
            return self.service.runner(workflow)
        opened = self.opened.workflows
        if workflow is None and len(opened) > 1:
            raise UsageError(f"Say which workflow: {', '.join(map(repr, opened))}.")
        if workflow is not None and workflow not in self.service.runners:
            raise NodeNotFound(f"This server has no workflow {workflow!r}. {near_misses(workflow, opened)}")
        if not self.may_start(name := workflow or next(iter(opened), "")):
            raise NotAllowed("Only an admin may start this workflow. See `client_workflows`.")
        return self.service.runner(name)

    def check_state(self, root: BaseNode[Any] | None, state: Mapping[str, Any] | None) -> None:
        if self.is_admin or not state:
            return
        if closed := sorted((by_key_name(root, state) if root else state).keys() - self.opened.state):
            raise NotAllowed(f"The state key {closed[0][:80]!r} is not open to users. See `client_state`.")

    def check_topic(self, topic: str) -> None:
        """A message does not say who sent it, and a node may take one on "paid" for the word of a payment service."""
        if not (self.is_admin or topic in self.opened.topics):
            raise NotAllowed(f"The topic {topic[:80]!r} is not open to users. See `client_topics`.")

    def check_resume(self, asked: shapes.Resume) -> None:
        if not self.is_admin and asked != shapes.Resume(turn=asked.turn):
            raise NotAllowed("Only an admin may set `on_divergence` or `retry`, since they can repeat finished work.")

    def answerer(self, claimed: str | None) -> str | None:
        """Only the token, which stands for no person, can name one."""
        if self.id is not None and claimed not in (None, self.id):
            raise NotAllowed("An answer is by whoever is signed in. Leave out `by`.")
        return self.id or claimed

    def may_answer(self, to: str | None, *, is_own: bool = True) -> bool:
        """Who may answer a question may also read it."""
        return self.is_admin or (is_own if to is None else to in self.roles)

    def check_answer(self, question: Recorded, value: Any, *, is_own: bool = True) -> None:
        assert question.asked
        if not self.may_answer(to := question.asked.to, is_own=is_own):
            raise NotAllowed(f"The question {question.asked.id} is addressed to {to!r}, and you lack that role.")
        if question.name.startswith(("$before", "$after")) and isinstance(value, dict):
            self.check_state(None, state if isinstance(state := value.get("state"), dict) else None)

    def redacted(self, value: T) -> T:
        """A result, an event or a call tree of one of their threads, without what they may not see."""
        return value if self.is_admin else redaction.redacted(value, self.may_answer)

    async def shown(self, thread_id: str, value: Any) -> Any:
        """The same as JSON, with its files."""
        return jsonable(with_shown_state(await self.service.root_of(thread_id), self.redacted(value)))

    async def shown_result(self, thread_id: str | None) -> Any:
        with suppress(ThreadNotFound):
            return await self.shown(thread_id, await self.service.result(thread_id)) if thread_id else None
        return None

    def worded(self, error: RatoonError) -> str:
        return str(error) if self.is_admin else redaction.worded(error)


def thread_id_in(segment: str) -> str:
    """A part of a path, which is still escaped."""
    try:
        return checked_id("thread id", unquote(segment, errors="surrogatepass"))
    except ValueError:
        raise ThreadNotFound(f"There is no thread {segment[:80]!r}: that cannot be a thread's id.") from None
