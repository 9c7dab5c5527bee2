"""Takes the secrets out of a thread that is exported, so that it still plays.

Each secret gets a mask of its own, which stands wherever the secret stood. So values that were equal stay equal, and
those that differed still do. Where today's code brings the real secret back, a mask matches any text.
The mask of a number is another number, since it has to fit the same type, and the JSON that a model wrote.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

from msgpack import ExtType

from ratoon.values.forms import ENUM, REGISTERED, WITH_FIELDS
from ratoon.values.packing import unpack
from ratoon.values.secrets import MASK, is_secret_name, masked, spellings

_TUPLE, _DECIMAL, _UUID, _URL, _SECRET = 1, 11, 12, 37, 38
_HOLD_TEXT = frozenset({1, 2, 3, 4, 13, 14, 15, 24, 25, 26, 27, REGISTERED.code, *WITH_FIELDS, _URL, _SECRET})
"""The forms whose parts may be changed. Those of a date or an Enum could not be read again."""
_PAIRS_FROM = {4: 1, 24: 1, 25: 1, 27: 2}
_UNKNOWN = f"{MASK}0{MASK}"
_NUMBER_MASKS = range(999_000_001, 999_100_000)
_ANY_MASK = re.compile(r"\*\*\*\d+\*\*\*|(?<!\d)9990\d{5}(?!\d)")
_BARE_MASK = re.compile(r"(\*\*\*\d+\*\*\*)|\*\*\*")
"""Without a number it is Markdown as well, which must not match any text."""
_NAMES_A_CODE = re.compile(r"(?:.*[_:. -])?(?:pin|passcode|otp|cvv|cvc)(?:[_ -]?(?:code|number))?", re.I)
_NAMES_ONE_SECRET = re.compile(r".*(?:key|token|secret|password|passwd|pwd|credential)(?:[_ -]?(?:code|number))?", re.I)
"""A number under any other name with such a word is about secrets, as `max_tokens` and `token_expiry` are."""
_ONLY_NAMES_SOMETHING = re.compile(
    r"keys?|pass|.*(?:sort|primary|foreign|cache|output|idempotency|partition|object|issue)[_-]?keys?"
    r"|key[_ -]?(?:point|finding|fact|takeaway|insight|term|word|topic|theme|idea|feature|result|metric|risk)s?"
    r"|.*(?:type|method|mode|scheme|provider|status)",
    re.I,
)
_SHORTEST, _SURELY_UNIQUE, _LONGEST_NAME = 4, 8, 16
_OF_A_REPLY = frozenset({"kind", "part_kind", "state", "finish_reason", "tool_name", "timestamp", "usage"})
"""Without these a model's reply could not be read again."""
_FILE_CLASSES = b"pydantic_ai.messages:"
"""Attachments have a serializer, which elsewhere may mean that a class masks its fields."""
_NAMED_IN_TEXT = re.compile(r"""(["'])([\w:. -]{1,60})\1\s{0,9}:\s{0,9}("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')""")
"""An entry of JSON or of a printed dict, wherever it stands in a text."""
_NAMED_NUMBER = re.compile(r"""(["'])([\w:. -]{1,60})\1\s{0,9}:\s{0,9}-?(\d{1,99})(?!\w)""")
_PART = re.compile(r"(?:^Bearer |^Basic |^Token |=)([^\s;=]+)")
"""What is secret by itself in the value of an Authorization or a Cookie header."""
_ASSIGNED = re.compile(r"""(?<![\w-])([\w-]{1,60})[\\"']{0,4} ?[=:] ?[\\"']{0,4}""")
"""A line of a `.env` file, of YAML or of headers, a form's field, or a field in a printed object."""
_UNQUOTED = re.compile(r"""[^\s\\"'&,;<>(){}\[\]]{1,4000}""")


def _is_secret(name: object) -> bool:
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    if not isinstance(name, str):
        return False
    return _names_a_code(name) or (is_secret_name(name) and not _ONLY_NAMES_SOMETHING.fullmatch(name))


def _looks_generated(text: str) -> bool:
    """For where a secret is only guessed at. "Password: forgotten" and "a Bearer token" hold none."""
    return len(text) >= _SURELY_UNIQUE and any(map(str.isdigit, text)) and any(map(str.isalpha, text))


@lru_cache(1024)
def _names_a_code(name: str) -> bool:
    return bool(_NAMES_A_CODE.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def _is_secret_number(name: object, value: object) -> bool:
    if not (type(value) in (int, float, Decimal) and value and isinstance(name, str) and _is_secret(name)):
        return False
    return _names_a_code(name) or bool(_NAMES_ONE_SECRET.fullmatch(name))


def _tag_of(tree: Any) -> ExtType | None:
    return tree[0] if type(tree) is list and tree and type(tree[0]) is ExtType and tree[0].code else None


def _number_in(tree: Any) -> Any:
    if (tag := _tag_of(tree)) and tag.code == _DECIMAL and (number := Decimal(tree[1])).is_finite():
        return number
    return tree if type(tree) in (int, float) else None


class Masks:
    """Owns the secrets of one thread. It is shown every value, as `unpack` gives it, before it masks any."""

    def __init__(self) -> None:
        self._masks: dict[str, str] = {}
        self._numbers: dict[float | Decimal, int] = {}
        self._spelled: dict[str, str] = {}
        self._pattern: re.Pattern[str] | None = None
        self._done: dict[str, str] = {}
        self.has_masked = False

    def note(self, tree: Any, name: str = "", is_hidden: bool = False) -> None:
        for number in _secret_numbers_in(tree, "secret" if is_hidden else name):
            mask = str(self._numbers.setdefault(abs(number), _NUMBER_MASKS.start + len(self._numbers)))
            if len(digits := str(abs(number)).removesuffix(".0")) >= _SHORTEST:
                self._masks[digits] = self._spelled[digits] = mask
        for secret in _secrets_in(tree, is_hidden or _is_secret(name)):
            mask = self._masks.setdefault(secret, f"{MASK}{len(self._masks) + 1}{MASK}")
            if len(secret) >= _SHORTEST:
                self._spelled |= dict.fromkeys(spellings(secret), mask)

    def value(self, tree: Any, name: str = "", is_hidden: bool = False) -> Any:
        is_hidden = is_hidden or _is_secret(name)
        if type(tree) is str:
            return self._whole(tree) if is_hidden and tree else self.text(tree)
        if (number := _number_in(tree)) and abs(number) in self._numbers:
            # A short one may as well be a count.
            if not (is_hidden or abs(number) >= 10 ** (_SHORTEST - 1)):
                return tree
            return [tree[0], str(self._number(number))] if type(number) is Decimal else self._number(number)
        if type(tree) is bytes:
            text = tree.decode(errors="surrogateescape")
            return self.value(text, "", is_hidden).encode(errors="surrogateescape")
        if type(tree) is dict:
            kept = _OF_A_REPLY if "part_kind" in tree or tree.get("kind") == "response" else ()
            return {self._key(k): item if k in kept else self.value(item, k, is_hidden) for k, item in tree.items()}
        if (tag := _tag_of(tree)) and tag.code == _UUID and (mask := self._masks.get(str(UUID(bytes=tree[1])))):
            self.has_masked = True
            return [tag, f"{MASK}{mask.strip('*'):0>10}{MASK}".encode()]  # It has to be 16 bytes.
        if type(tree) is not list or (tag and tag.code not in _HOLD_TEXT):
            return tree
        if tag and tag.code == _SECRET and type(tree[1]) in (int, float):
            self.has_masked = True
            return [tag, type(tree[1])()]
        made = []
        for part, hides, hidden in _parts(tree, is_hidden):
            if hidden is not None:
                made.append({key: self.value(item, key, hides or key in hidden) for key, item in part.items()})
            else:
                made.append(self.value(part, "", hides))
        return made

    def text(self, text: str) -> str:
        if (done := self._done.get(text)) is None:
            if self._spelled and self._pattern is None:
                self._pattern = re.compile("|".join(map(_as_pattern, sorted(self._spelled, key=len, reverse=True))))
            known = self._pattern.sub(lambda found: self._spelled[found[0]], text) if self._pattern else text
            known = _NAMED_NUMBER.sub(self._named_number, known) if self._numbers else known
            if (done := masked(known)) != known:
                done = _BARE_MASK.sub(lambda found: found[1] or _UNKNOWN, done)
            self._done[text] = done
            self.has_masked |= done != text
        return done

    def _key(self, key: Any) -> Any:
        """Code looks values up by their names, and a weak password may be such a word."""
        is_name = type(key) is str and key.isidentifier() and len(key) < _LONGEST_NAME
        return key if is_name and not _looks_generated(key) else self.value(key)

    def _number(self, secret: Any) -> Any:
        self.has_masked = True
        return type(secret)(self._numbers[abs(secret)] * (-1 if secret < 0 else 1))

    def _named_number(self, found: re.Match[str]) -> str:
        if (number := int(found[3])) not in self._numbers or not _is_secret_number(found[2], number):
            return found[0]
        return found[0].removesuffix(found[3]) + str(self._number(number))

    def _whole(self, secret: str) -> str:
        self.has_masked = True
        return self._masks.get(secret, _UNKNOWN)


def _as_pattern(secret: str) -> str:
    """A short one counts only as a word, since it may be part of any other."""
    return re.escape(secret) if len(secret) >= _SURELY_UNIQUE else rf"(?<!\w){re.escape(secret)}(?!\w)"


def _parts(items: list[Any], is_hidden: bool) -> Iterator[tuple[Any, bool, set[str] | None]]:
    """Each with whether it is a secret and, for an object's fields, those that its class keeps from being shown."""
    tag = _tag_of(items)
    for at, part in enumerate(items):
        if at == len(items) - 1 and _is_named_pair(items, tag):
            yield part, True, None
        elif tag is None:
            yield part, is_hidden, None
        elif tag.code in WITH_FIELDS and at == 1 and type(part) is dict:
            shown = (tag.data.split(b"\0")[3:] or [b"{}"])[0]
            rules = {} if tag.data.startswith(_FILE_CLASSES) else json.loads(shown)
            yield part, is_hidden, {key for key in part if isinstance(rules.get(key, rules.get("*")), bool)}
        elif tag.code in WITH_FIELDS:  # Names of fields come in lists, and private attributes in a map.
            yield part, type(part) is dict and (is_hidden or at == 4), None
        elif (first := _PAIRS_FROM.get(tag.code)) is not None:
            yield part, at > first and (at - first) % 2 == 1 and (is_hidden or _is_secret(items[at - 1])), None
        else:
            yield part, tag.code == _SECRET or (is_hidden and tag.code not in (_URL, REGISTERED.code)), None


def _is_named_pair(items: list[Any], tag: ExtType | None) -> bool:
    """As in a list of HTTP headers. Two plain words are more likely a list of words."""
    match items[1:] if tag and tag.code == _TUPLE else items:
        case [str() | bytes() as name, str() | bytes() as value] if len(value) >= _SURELY_UNIQUE and len(name) < 60:
            return not value.isalpha() and _is_secret(name)
    return False


def _secrets_in_text(text: str) -> Iterator[str]:
    """A model writes a tool's arguments as JSON, and a tool may return the body of a response, or print a dict."""
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith(("{", "[")):
            yield from _secrets_in(json.loads(text), False)
            return
    for _, name, quoted in _NAMED_IN_TEXT.findall(text):
        if _is_secret(name):
            yield quoted[1:-1]
    values = (_UNQUOTED.match(text, each.end()) for each in _ASSIGNED.finditer(text) if _is_secret(each[1]))
    assigned = [each[0].rstrip(".") for each in values if each]
    in_addresses = _between(masked(text).split(MASK), text) or ()
    yield from filter(_looks_generated, (*assigned, *in_addresses))


def _secrets_in(tree: Any, is_hidden: bool) -> Iterator[str]:
    if type(tree) in (str, bytes):
        text = tree if type(tree) is str else tree.decode(errors="surrogateescape")
        yield from [text, *filter(_looks_generated, _PART.findall(text))] if is_hidden else _secrets_in_text(text)
    elif type(tree) is dict:
        for key, item in tree.items():
            name = tree.get("name", tree.get("key")) if key == "value" else key  # As many APIs list their headers.
            yield from _secrets_in(item, is_hidden or _is_secret(name))
    elif is_hidden and (tag := _tag_of(tree)) and tag.code == _UUID:
        yield str(UUID(bytes=tree[1]))
    elif type(tree) is list and not ((tag := _tag_of(tree)) and tag.code not in _HOLD_TEXT):
        for part, hides, hidden in _parts(tree, is_hidden):
            yield from _secrets_in(part, hides)
            for key in hidden or ():
                yield from _secrets_in(part[key], True)


def _secret_numbers_in(tree: Any, name: object) -> Iterator[float]:
    if _is_secret_number(name, number := _number_in(tree)):
        yield number
    elif type(tree) in (str, bytes):
        for _, inner, digits in _NAMED_NUMBER.findall(tree if type(tree) is str else tree.decode("latin-1")):
            yield from _secret_numbers_in(int(digits), inner)
    elif type(tree) is dict:
        for key, item in tree.items():
            yield from _secret_numbers_in(item, key)
    elif type(tree) is list and not ((tag := _tag_of(tree)) and tag.code not in _HOLD_TEXT):
        has_pairs = tag is not None and tag.code in _PAIRS_FROM
        name = "secret" if tag and tag.code == _SECRET else name
        for before, (item, _, hidden) in zip([None, *tree], _parts(tree, False), strict=False):
            yield from _secret_numbers_in(item, before if has_pairs else name)
            for key in hidden or ():
                yield from _secret_numbers_in(item[key], "secret")


def fits_masked(recorded: bytes, blob: bytes) -> bool:
    """Whether today's value is the recorded one, but for what the masks stand for."""
    return _fits(unpack(recorded), unpack(blob))


def _fits(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if type(old) is bytes:
        return _fits(old.decode("latin-1"), new.decode("latin-1"))
    if type(old) is str:
        return old == new or _between(_ANY_MASK.split(old), new) is not None
    if type(old) is dict:
        return old.keys() == new.keys() and all(_fits(item, new[key]) for key, item in old.items())
    if type(old) is list:
        is_secret = (tag := _tag_of(old)) and tag.code == _SECRET
        return len(old) == len(new) and (_fits(tag, new[0]) if is_secret else all(map(_fits, old, new)))
    if type(old) is ExtType and old.code >= min(ENUM.code, *WITH_FIELDS):
        return bool(old.code == new.code and _class_name(old) == _class_name(new))
    return bool(old == new) or (type(old) in (int, float) and _NUMBER_MASKS.start <= abs(old) < _NUMBER_MASKS.stop)


def _class_name(tag: ExtType) -> bytes:
    return tag.data.partition(b"\0")[0].rpartition(b":")[2]


def _between(pieces: list[str], text: str) -> list[str] | None:
    """What the text has in place of the masks that stood between these pieces. None if it does not fit them."""
    if len(pieces) < 2 or not text.startswith(pieces[0]):
        return None
    at, gaps = len(pieces[0]), []
    for piece in pieces[1:-1]:
        if (found := text.find(piece, at)) < 0:
            return None
        gaps.append(text[at:found])
        at = found + len(piece)
    return [*gaps, text[at:].removesuffix(pieces[-1])] if text[at:].endswith(pieces[-1]) else None
