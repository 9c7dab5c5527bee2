"""What the user of an AG-UI front end has said: text and files, and how to take them."""

from typing import Any

from ag_ui import core as ag
from pydantic import ValidationError, field_validator

from ratoon.errors import UsageError
from ratoon.server import shapes
from ratoon.server.files import attachment


class RunInput(ag.RunAgentInput):
    """AG-UI's RunAgentInput. A message may also have the `binary` parts of the protocol's versions before 1.0."""

    @field_validator("messages", mode="before")
    @classmethod
    def _with_current_parts(cls, messages: Any) -> Any:
        for message in messages if isinstance(messages, list) else ():
            match message:
                case {"role": "user", "content": list(parts)}:
                    message["content"] = list(map(_current, parts))
        return messages


def _current(part: Any) -> Any:
    if not (isinstance(part, dict) and part.get("type") == "binary"):
        return part
    kind, key = next(((each, each) for each in ("data", "url") if part.get(each)), ("file", "id"))
    source = {"type": kind, "value": part.get(key), "mimeType": part.get("mimeType", part.get("mime_type"))}
    return {"type": "document", "source": source, "metadata": {"filename": part.get("filename")}}


def turn_options(body: ag.RunAgentInput) -> shapes.TurnOptions:
    """Those in `forwardedProps.ratoon`. Front ends forward other things of their own."""
    sent = body.forwarded_props.get("ratoon") if isinstance(body.forwarded_props, dict) else None
    try:
        return shapes.TurnOptions.model_validate(sent or {})
    except ValidationError as error:
        cause = error.errors()[0]
        raise UsageError(f"{'.'.join(map(str, ['forwardedProps.ratoon', *cause['loc']]))}: {cause['msg']}.") from None


def last_message(body: ag.RunAgentInput) -> list[Any] | None:
    """The parts of the last user message, if there is one."""
    said = next((each for each in reversed(body.messages) if isinstance(each, ag.UserMessage)), None)
    if said is None:
        return None
    if isinstance(said.content, str):
        return [said.content]
    return [_content(f"Part {number} of the message", part) for number, part in enumerate(said.content, 1)]


def has_new_message(body: ag.RunAgentInput) -> bool:
    """Whether nothing has answered the last user message. A front end may put an empty reply after it in advance."""
    for each in reversed(body.messages):
        if isinstance(each, ag.UserMessage):
            return True
        if isinstance(each, ag.ToolMessage) or (
            isinstance(each, ag.AssistantMessage) and (each.content or each.tool_calls)
        ):
            break
    return False


def _content(whose: str, part: ag.ContentPart) -> Any:
    if isinstance(part, ag.TextPart):
        return part.text
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    known: dict[str, Any] = {"name": name if isinstance(name, str) else None, "media_type": part.source.mime_type}
    match part.source.type:
        case "data":
            return attachment(whose, shapes.FileData(data=part.source.value, **known))
        case "url":
            return attachment(whose, shapes.FileLink(url=part.source.value, **known))
    # A provider would look it up in the app's account, among everybody's files.
    raise UsageError(f"{whose} names a file by its id at a provider. Send its data or a public URL.")
