"""What to leave out when a request is refused, so that no earlier message can make every later turn fail."""

from collections.abc import Iterator

from ratoon.agents.conversation import NO_FILES, NOTHING, Chat
from ratoon.agents.sizes import has_files
from ratoon.errors import NodeFailed

_OF_CONTENT = {"ModelRequestRejectedError", "ContentFilterError", "OutputTokenLimitExceeded"}
_OF_FILES = {"NotImplementedError", "UserError", "HTTPStatusError"}
"""What pydantic-ai raises for a kind of file that a model does not take, or an address that it cannot fetch."""
_OF_THE_SETUP = {"ModelAuthenticationError", "ModelNotFoundError", "ModelSchemaTooComplexError"}


def is_refusal(error: NodeFailed) -> bool:
    """Whether what the request held may be to blame."""
    kinds = {name.rpartition(":")[2] for name in error.lineage}
    is_bad_request = "ModelHTTPError" in kinds and error.message.startswith(("status_code: 400", "status_code: 41"))
    return (is_bad_request or not kinds.isdisjoint(_OF_CONTENT | _OF_FILES)) and kinds.isdisjoint(_OF_THE_SETUP)


def what_to_withhold(chat: Chat) -> Iterator[dict[int, int]]:
    """More each time. The stopped turns that no reply has followed come first, since no provider has taken them."""
    messages, unanswered = chat.transcript.lend(), []
    for each in reversed(chat.shown):
        if "stopped" not in each.entry.notes:
            break
        unanswered.append(each.index)
    with_files = {
        each.index: NO_FILES
        for each in chat.shown
        if any(has_files(getattr(p, "content", "")) for m in messages[each.begin : each.end] for p in m.parts)
    }
    if with_files.keys() & unanswered:
        yield {index: NO_FILES for index in unanswered if index in with_files}
    if unanswered:
        yield dict.fromkeys(unanswered, NOTHING)
    if with_files.keys() - unanswered:
        yield with_files
