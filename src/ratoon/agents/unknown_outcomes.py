"""pydantic-ai tells a model to try again after some failures of a tool that may have acted. They fail the agent."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_INVALID_PARAMS, _INTERNAL_ERROR = -32602, -32603
_OF_THE_PROTOCOL = range(-32768, -31999)
_FOR_AN_HTTP_STATUS = "Server returned an error response"
"""What the MCP client makes of a status such as 401 or 504. It keeps nothing else of it."""


@contextmanager
def failing_if_unknown() -> Iterator[None]:
    from pydantic_ai.exceptions import ModelRetry, ToolFailed

    try:
        yield
    except (ModelRetry, ToolFailed) as error:
        if error.message.startswith("Timed out after") and isinstance(error.__context__, TimeoutError):
            raise TimeoutError(f"{error.message} The tool may have acted.") from None
        if _is_no_answer(error.__cause__):
            raise ConnectionError(
                f"The MCP server did not answer, or refused the connection's credentials: {error.message}"
            ) from error.__cause__
        raise


def _is_no_answer(error: Any) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_no_answer, error.exceptions))
    mcp_error: Any = getattr(sys.modules.get("mcp.shared.exceptions"), "MCPError", ())
    if not isinstance(error, mcp_error):
        return False
    if error.code == _INTERNAL_ERROR:
        return bool(error.message == _FOR_AN_HTTP_STATUS)
    return error.code in _OF_THE_PROTOCOL and error.code != _INVALID_PARAMS
