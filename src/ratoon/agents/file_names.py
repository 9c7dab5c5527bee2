"""pydantic-ai gives OpenAI every document as `filename.pdf` or the like, so a line before it says what it is called."""

from dataclasses import replace
from typing import Any

from pydantic_ai.messages import BinaryContent, DocumentUrl, ModelMessage, UserPromptPart
from pydantic_ai.models import Model

from ratoon.agents.content import label_of
from ratoon.agents.models import members_of


def with_documents_named(messages: list[ModelMessage], model: Model) -> list[ModelMessage]:
    kinds = (cls for each in members_of(model) for cls in type(each).__mro__)
    if not any(cls.__module__.startswith("pydantic_ai.models.openai") for cls in kinds):
        return messages
    named: list[Any] = messages.copy()
    for at, message in enumerate(named):
        if any(type(part) is UserPromptPart and type(part.content) is not str for part in message.parts):
            named[at] = replace(message, parts=list(map(_with_labels, message.parts)))
    return named


def _with_labels(part: Any) -> Any:
    if type(part) is not UserPromptPart or isinstance(part.content, str):
        return part
    content: list[Any] = []
    items: Any = part.content
    for item in items:
        is_document = isinstance(item, DocumentUrl) or (isinstance(item, BinaryContent) and item.is_document)
        if is_document and item._identifier and (label := label_of(item.identifier)) not in content[-1:]:
            content.append(label)
        content.append(item)
    return replace(part, content=content)
