"""pydantic-ai tells a model to try again after some failures of a tool that may have acted. They fail the agent."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_INVALID_PARAMS = -32602
_OF_THE_PROTOCOL = range(-32768, -31999)
"""Among them is the internal error, -32603. The client reports an HTTP status such as 401 or 504 as that, a gateway
sends it when it loses its server, and a server when it cannot send the result of a tool that has run."""
_OF_HTTP = frozenset({401, 408, *range(500, 600)})
"""Some gateways give their status as the code."""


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
                "The MCP server did not answer, broke down or refused the credentials, so the tool may have acted: "
                + error.message
            ) from error.__cause__
        raise


def _is_no_answer(error: Any) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_no_answer, error.exceptions))
    mcp_error: Any = getattr(sys.modules.get("mcp.shared.exceptions"), "MCPError", ())
    if not isinstance(error, mcp_error):
        return False
    return error.code in _OF_HTTP or (error.code in _OF_THE_PROTOCOL and error.code != _INVALID_PARAMS)
