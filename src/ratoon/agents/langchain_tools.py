"""A LangChain tool as ratoon's. This is imported only once a program gives an agent one."""

from base64 import b64decode
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic import ValidationError
from pydantic_ai import AudioUrl, BinaryContent, DocumentUrl, ImageUrl, ToolFailed, VideoUrl

from ratoon.agents.arguments import problems_of
from ratoon.agents.tool_runs import current_run
from ratoon.agents.tools import BaseTool
from ratoon.engine.context import Context

_URLS = {"image": ImageUrl, "audio": AudioUrl, "video": VideoUrl, "file": DocumentUrl}


class LangChainTool(BaseTool):
    """Not by pydantic-ai's adapter, which shows a model the injected arguments and cannot run an async tool."""

    def __init__(self, tool: Any) -> None:
        parameters = convert_to_openai_function(tool).get("parameters")
        super().__init__(tool.name, tool.description, parameters=parameters, parallel=True)
        self._tool = tool

    async def call(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        run, tool = current_run.get(), self._tool
        # A model must not fill what LangChain hides from it, such as an `InjectedToolArg`.
        hidden = tool.get_input_jsonschema().get("properties", {}).keys() - tool.args.keys()
        given = {name: value for name, value in arguments.items() if name not in hidden}
        call_id = (run and run.call_id) or ctx.node_path
        try:
            message = await tool.ainvoke({"type": "tool_call", "name": tool.name, "args": given, "id": call_id})
        except ValidationError as error:
            if error.title != getattr(tool.args_schema, "__name__", None):
                raise
            raise ToolFailed(f"The arguments cannot be used: {problems_of(error)}.") from None
        if not isinstance(message, ToolMessage):
            return message
        if message.status == "error":
            raise ToolFailed(str(message.text))
        return message.content if isinstance(message.content, str) else list(map(_part, message.content_blocks))


def _part(block: Any) -> Any:
    if block["type"] in _URLS and block.get("base64") and block.get("mime_type"):
        return BinaryContent(b64decode(block["base64"]), media_type=block["mime_type"])
    if block["type"] in _URLS and block.get("url"):
        return _URLS[block["type"]](block["url"], media_type=block.get("mime_type"))
    return block.get("text", block)
