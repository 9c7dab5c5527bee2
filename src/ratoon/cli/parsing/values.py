"""Command-line text as values. It stays text (`007`, `no`) unless an annotation or a schema asks for more."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from ratoon.client.service import ThreadService
from ratoon.client.shown_state import by_key_name
from ratoon.errors import InvalidAnswer, LimitExceeded, UnsupportedValue, UsageError
from ratoon.ledger.results import Question
from ratoon.nodes.base import BaseNode, input_type_of, runnable_of
from ratoon.nodes.function import FunctionNode
from ratoon.nodes.inputs import needs_input
from ratoon.nodes.parameters import parameters_of
from ratoon.nodes.walker import plan_of
from ratoon.nodes.workflow import nodes_within
from ratoon.values.codec import encode
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.fingerprint import brief

_KINDS: dict[str, tuple[type, str]] = {
    "integer": (int, "a whole number"),
    "number": (float, "a number"),
    "boolean": (bool, "yes or no"),
    "object": (dict, "a JSON object"),
    "array": (list, "a JSON array"),
    "null": (type(None), "null"),
    "string": (str, "text"),
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def pairs(option: str, form: str, given: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in given:
        key, equals, value = each.partition("=")
        if not key or not equals:
            raise UsageError(f"{option} takes {form}, not {brief(each)}.")
        if found.setdefault(key, value) != value:
            raise UsageError(f"{option} gives {key!r} two values. Keep one.")
    return found


def input_value(root: BaseNode[Any], text: str | None, attached: Sequence[str] = ()) -> Any:
    if attached:  # These import pydantic-ai, which is slow.
        from ratoon.agents.attachments import input_with_files
        from ratoon.cli.parsing.attachments import attachment

        return input_with_files(root, [*([text] if text else []), *map(attachment, attached)])
    if text is not None:
        return _typed(text, input_type_of(root), f"The input of {root.name!r}")
    if needs_input(root):
        raise UsageError(
            f"{root.name!r} needs an input ({Converter(input_type_of(root))}). Give INPUT or --input-file."
        )
    return None


def state_values(root: BaseNode[Any], texts: Mapping[str, str]) -> dict[str, Any]:
    named = by_key_name(root, texts)
    return {key: _typed(text, next(_annotations_of(root, key), Any), f"--state {key}") for key, text in named.items()}


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"VALUE is not valid JSON: {error}. Leave out --parse-json to send it as text.") from None


def span(option: str, text: str) -> float:
    """In seconds. A bare number is refused: whoever means 30 days must not get 30 seconds."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text)):
        raise UsageError(f"{option} takes a number and s, m (minutes), h, d or w, such as 30d, not {brief(text)}.")
    return float(match[1]) * _SECONDS[match[2]]


def answer_value(question: Question, text: str) -> Any:
    """The value that the text stands for. The runner checks it against the rest of the schema."""
    options = list(_options(question.schema))
    for spelt in (str, lambda word: word.strip().casefold()):
        if len(same := [choice for choice in _choices(options) if spelt(_word(choice)) == spelt(text)]) == 1:
            return same[0]
    kinds = _kinds(options)
    if not question.schema or "string" in kinds:
        return text
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if not options or any(type(value) is _KINDS[kind][0] for kind in kinds):
            return value
    for kind in kinds:
        with suppress(Unfit):
            return Converter(_KINDS[kind][0])(text.strip())
    if not options:
        return text
    raise InvalidAnswer(f"The answer to {question.id} is {expected(question)}, not {brief(text)}.")


def expected(question: Question) -> str:
    """What to type, in words."""
    options = list(_options(question.schema))
    words = [*map(_word, _choices(options)), *(_KINDS[kind][1] for kind in _kinds(options))]
    fields = [name for option in options for name in option.get("properties", ())]
    return (" or ".join(words) or "text") + (f" with {', '.join(fields)}" if fields else "")


def _typed(text: str, hint: Any, whose: str) -> Any:
    if _takes_text(hint):
        return text
    convert = Converter(hint)
    with suppress(ValueError, Unfit):
        is_as_written = not convert.incoming.differs
        value = convert.adapter.validate_json(text) if is_as_written else convert(json.loads(text))
        if not isinstance(value, Decimal):  # As a JSON number it has been through a float.
            return _storable(value, json.loads(text))
    try:
        if text.lstrip().startswith(("{", "[")):
            with suppress(Unfit):
                return _storable(convert(text.strip()), text.strip())
            return convert(json.loads(text))  # For its error, which names the field.
        return _storable(convert(text.strip()), text.strip())
    except Unfit as error:
        raise UsageError(f"{whose} does not fit: {error}. Write lists and objects as JSON.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{whose} is read as {convert}, but is not valid JSON: {error}.") from None


def _storable(converted: Any, plain: Any) -> Any:
    """A type that cannot be stored, such as a compiled pattern, is left for the node's own annotation to make."""
    try:
        encode(converted)
    except UnsupportedValue:
        return plain
    except LimitExceeded:
        pass  # The runner's limits are lower, and its error says whose value it is.
    return converted


def _takes_text(hint: Any) -> bool:
    if get_origin(hint) in (Union, UnionType):
        return any(map(_takes_text, get_args(hint)))
    return _takes_text(get_args(hint)[0]) if get_origin(hint) is Annotated else hint in (Any, object, str)


def _annotations_of(root: BaseNode[Any], key: str) -> Iterator[Any]:
    nodes = [root, *nodes_within(root)]
    for each in nodes:
        if (plan := plan_of(each)) and (schema := plan.boundary.schema) and key in schema.fields:
            yield schema.fields[key].convert.annotation
        elif isinstance(each, FunctionNode) and key in runnable_of(each).binds:
            yield from (p.convert.annotation for p in parameters_of(each.func, "state") if p.name == key and p.convert)


def _options(whole: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The parts of a schema that each describe one form of answer."""
    queue: list[Any] = [whole]
    for part in queue:
        if isinstance(part, dict):
            if part.keys() & {"type", "enum", "const"}:
                yield part
                continue
            named = (whole or {}).get("$defs", {}).get(str(part.get("$ref")).removeprefix("#/$defs/"))
            inner = [named, *part.get("anyOf", ()), *part.get("oneOf", ()), *part.get("allOf", ())]
            queue += [each for each in inner if each not in queue]


def _choices(options: list[dict[str, Any]]) -> list[Any]:
    return [choice for each in options for choice in ([each["const"]] if "const" in each else each.get("enum", ()))]


def _kinds(options: list[dict[str, Any]]) -> list[str]:
    named = [each["type"] for each in options if not each.keys() & {"enum", "const"}]
    return [kind for kind in _KINDS if any(kind == each or (type(each) is list and kind in each) for each in named)]


def _word(choice: Any) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)


async def answer_values(service: ThreadService, thread_id: str, texts: Mapping[str, str]) -> dict[str, Any]:
    """Each text as its question's schema reads it. Closed questions count, since an answer may be repeated."""
    asked: dict[str, Question] = {}
    for all_turns in (False, True):
        if len(asked) < len(texts):
            calls = (await service.load(thread_id, all_turns=all_turns)).history.calls.values()
            asked = {c.asked.id: c.question(plain=True) for c in calls if c.asked and c.asked.id in texts}
    return {key: answer_value(asked[key], text) if key in asked else text for key, text in texts.items()}
