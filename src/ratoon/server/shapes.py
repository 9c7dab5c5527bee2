"""The bodies of requests and responses, as the OpenAPI document describes them. Times are seconds since the epoch."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from ratoon.client.resume_choices import Choice
from ratoon.engine.driver import Retry
from ratoon.engine.inputs import Expect, IfBusy
from ratoon.ledger.records import OnDivergence, Route, Status
from ratoon.ledger.results import Question, Usage
from ratoon.ledger.tree import CallStatus, Outline


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _File(_Body):
    name: str | None = Field(None, description="The file's name.")
    media_type: str | None = Field(None, description="Such as image/png. By default the extension tells it.")


class FileData(_File):
    data: str = Field(description="The file, in base64.", json_schema_extra={"contentEncoding": "base64"})


class FileLink(_File):
    url: str = Field(description="A public http(s) URL, or a data: URL in base64.")


class TurnOptions(_Body):
    user: str | None = Field(None, description="Whose thread it is. For admins.")
    labels: dict[str, str] | None = Field(None, description="For admins.")
    if_busy: IfBusy = "refuse"
    priority: int | None = Field(None, description="For admins.")


class Start(TurnOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Sum this up.", "attachments": [{"name": "a.txt", "data": "SGku"}]}]}
    )

    workflow: str | None = None
    thread_id: str | None = None
    input: Any = None
    attachments: list[FileData | FileLink] = Field([], description="With these, the input is `[input, *attachments]`.")
    state: dict[str, Any] | None = None
    request_id: str | None = None
    expect: Expect | None = Field(None, description="Refuse the request unless the thread is new, or exists.")
    will_listen: bool = Field(False, description="Have a worker in another process stream the first reply too.")


class Answers(_Body):
    answers: dict[str, Any]
    state: dict[str, Any] | None = None
    by: str | None = Field(default=None, description="Who answers. Only with the token.")


class ForTurn(_Body):
    turn: int | None = Field(
        default=None, ge=1, description="Refuse the request unless the turn with this number is the latest."
    )


class Message(_Body):
    topic: str
    value: Any = None


class Resume(ForTurn):
    on_divergence: OnDivergence = "fail"
    retry: Retry | None = None


class Fork(_Body):
    at: str
    new_thread_id: str | None = None
    state: dict[str, Any] | None = None
    resume: bool = False


class Me(TypedDict):
    id: str | None
    """None with the token."""
    roles: list[str]
    is_admin: bool


class Removed(TypedDict):
    removed: int


class StillOpen(TypedDict):
    """The response to an answer in another user's thread."""

    thread_id: str
    questions: list[Question]


class ThreadSummary(TypedDict):
    thread_id: str
    workflow: str
    status: Status
    questions: int
    tokens: int
    waits_for: str | None
    created_at: float
    updated_at: float
    user: str | None
    labels: dict[str, str]
    queued: int


class ThreadProgress(ThreadSummary):
    posted: int
    """How many answers, messages, cancels and queued inputs it has had."""
    seq: int
    """That of its last record."""


class ThreadPage(TypedDict):
    threads: list[ThreadSummary]
    next: str | None


class Asking(TypedDict):
    thread_id: str
    workflow: str
    asked_at: float
    question: Question
    user: str | None
    """Whose thread it is, so that an approver knows whom they decide for."""
    has_thread: bool
    """Whether you may read its thread."""


class InboxCount(TypedDict):
    count: int
    has_more: bool
    """Whether there are older threads with questions, which were not counted."""


class ChatTurn(TypedDict):
    number: int
    started_at: float
    status: Status
    input: Any
    items: list[dict[str, Any]]
    """Each has a `kind`: reply, tool, refusal, handoff, question or message."""
    usage: Usage
    error: str | None


class Chat(TypedDict):
    turns: list[ChatTurn]
    queued: list[Any]
    """The inputs that wait to become turns."""
    seq: int


class Unreadable(TypedDict):
    thread_id: str
    workflow: str
    error: str


class InboxPage(TypedDict):
    questions: list[Asking]
    unreadable: list[Unreadable]
    next: str | None


class TurnOutline(Outline):
    choices: list[Choice]
    """The values of `on_divergence` or `retry` with which a resume can get further."""


class ToolUse(TypedDict):
    call: int
    name: str
    arguments: Any
    result: Any
    status: CallStatus
    error: str | None
    by_hook: bool
    """Whether `before_tool` gave the result or the error, so that the tool did not run."""


class Round(TypedDict):
    call: int
    status: CallStatus
    sent: list[str] | None
    """The text that the request added. It is recorded with the reply."""
    input: Any
    """The agent's, if its first request has no reply."""
    reply: dict[str, Any] | None
    error: str | None
    tools: list[ToolUse]
    not_run: dict[str, int]
    """By a tool's name, how many of the reply's calls were turned down before they began."""


class GraphEdge(TypedDict):
    source: str
    target: str
    route: Route | None


class GraphNode(TypedDict):
    name: str
    kind: Literal["node", "agent", "tool", "join", "workflow"]
    description: str | None
    graph: "GraphShape | None"


class GraphShape(TypedDict):
    nodes: list[GraphNode]
    edges: list[GraphEdge]


class WorkflowShape(GraphNode):
    input_schema: dict[str, Any] | None
    needs_input: bool
    chats: bool
    """Whether one of its declared nodes is an agent that chats."""
    state_schema: dict[str, Any] | None
