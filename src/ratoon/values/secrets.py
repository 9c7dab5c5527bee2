"""Takes secrets out of the text of errors. Clients quote the address that failed, and errors are stored for good."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(
    r"\w*(?:(?<!mon)key|token|secret|password|passwd|passphrase|credential)s?|pass|pwd|sig|signature|auth"
    r"|authorization|cookie|jwt|appid"
)
_NOT_SECRETS = frozenset({"true", "false", "none", "null"})
_ABOUT_A_SECRET = re.compile(r"^PWD$|_(?:FILE|PATH|DIR|SOCK|MODE|TYPE|METHOD|LIMIT|TTL|PREFIX)$", re.I)
"""`TOKEN_LIMIT` and `KEY_FILE` hold none, and an error needs their values to make sense."""
_PATTERNS = re.compile(
    r"(?<=://)[^\s/:\[]{0,200}:(?!\d+[/?#,'])(?P<password>[^\s\"]{1,300})@"
    r"|(?<=://)(?P<token>[\w.~%-]{20,300})@"
    r"|(?:\bBearer |\b(?i:password)=|(?i:authorization)\W{1,4}Basic )(?P<given>[^\s&'\"]+)"
    r"|(?<=[?&;#])(?P<name>[\w.%\[\]-]{1,60})=(?P<value>[^\s&#?'\"<>]+)"
)
_SURELY_UNIQUE = 8
"""A shorter secret is masked only where it stands as a word, since it may be part of any other."""


@lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    """Whether a variable, header or query parameter is named like a key: `apiKey`, but not `keyword`."""
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in _WORDS.findall(name))


def masked(text: str, secrets: Iterable[str] = ()) -> str:
    """Without passwords and keys in addresses, those of the environment, and the given ones."""
    return _PATTERNS.sub(_masked_match, without_known(text, secrets))


def without_known(text: str, secrets: Iterable[str] = (), mask: str = MASK) -> str:
    """Without the given secrets and those of the environment, however they are quoted."""
    known = {form for secret in (*secrets, *_in_environment()) if len(secret) >= 4 for form in spellings(secret)}
    for secret in sorted((each for each in known if each in text), key=len, reverse=True):
        edge = "" if len(secret) >= _SURELY_UNIQUE else r"\w"
        text = re.sub(rf"(?<!{edge}){re.escape(secret)}(?!{edge})" if edge else re.escape(secret), mask, text)
    return text


def _masked_match(match: re.Match[str]) -> str:
    if match["name"] and not is_secret_name(match["name"]):
        return f"{match['name']}={_PATTERNS.sub(_masked_match, match['value'])}"  # It may be an address itself.
    start, end = match.span(match.lastgroup or 0)
    return match.string[match.start() : start] + MASK + match.string[end : match.end()]


def _in_environment() -> Iterator[str]:
    for name, given in os.environ.items():
        value = given.strip()
        is_setting = value.lower() in _NOT_SECRETS or (value.isdigit() and name.upper().endswith("S"))  # MAX_TOKENS
        if not is_setting and is_secret_name(name) and not _ABOUT_A_SECRET.search(name):
            yield value
        elif "://" in value and (found := _PATTERNS.search(value)) and found["password"]:
            yield unquote(found["password"])


def spellings(secret: str) -> tuple[str, ...]:
    raw = secret.encode(errors="backslashreplace")
    escaped = repr(secret)[1:-1], repr(repr(secret)[1:-1])[1:-1], repr(raw)[2:-1], json.dumps(secret)[1:-1]
    return secret, *escaped, quote(raw), quote(raw, safe=""), quote_plus(raw)
