"""Files that people hand to a front end, as a turn's input.

What no model could read is refused here, since in a chat it would be sent again with every later turn.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, get_args
from urllib.parse import urlsplit

from pydantic_ai import messages as ai

from ratoon.agents.content import TEXT_TYPES
from ratoon.agents.sendable import mended
from ratoon.errors import UsageError
from ratoon.nodes.base import BaseNode, input_type_of
from ratoon.nodes.inputs import fitted_input
from ratoon.values.conversion import Converter

Attachment = ai.BinaryContent | ai.FileUrl

_URL_CLASSES: dict[str, type[ai.FileUrl]] = {"image": ai.ImageUrl, "audio": ai.AudioUrl, "video": ai.VideoUrl}
_KNOWN = {
    media_type
    for kind in (ai.ImageMediaType, ai.AudioMediaType, ai.VideoMediaType, ai.DocumentMediaType)
    for media_type in get_args(kind)
}
_SAME_AS = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/x-wav": "audio/wav",
    "audio/x-aiff": "audio/aiff",
    "application/x-yaml": "application/yaml",
    **dict.fromkeys(["application/jsonl", "application/x-ndjson", "application/sql", "application/x-sh"], "text/plain"),
}


def file_attachment(whose: str, data: bytes, name: str | None, media_type: str | None) -> ai.BinaryContent:
    """`whose` names it in an error. Without a `media_type`, the name's extension tells it."""
    media_type = _media_type(whose, name or "", media_type)
    if media_type.startswith(TEXT_TYPES):
        try:
            data = data.decode("utf-8-sig").encode()
        except UnicodeDecodeError as error:
            raise UsageError(f"{whose} is text, but not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    if not data:
        raise UsageError(f"{whose} is empty.")
    return ai.BinaryContent(data, media_type=media_type, identifier=mended(name) if name else None)


def url_attachment(whose: str, url: str, name: str | None, media_type: str | None) -> ai.FileUrl:
    """It is not fetched. A provider may read other schemes, such as s3://, with the rights of the app's account."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UsageError(f"{whose} is not a URL: {error}.") from None
    if parts.scheme not in ("http", "https") or not parts.hostname or not url.isprintable():
        raise UsageError(f"{whose} is not an http:// or https:// URL.")
    if not media_type and ai.VideoUrl(url).is_youtube:
        media_type = "video/mp4"
    media_type = _media_type(whose, name if name and "." in name else parts.path, media_type)
    cls = _URL_CLASSES.get(media_type.partition("/")[0], ai.DocumentUrl)
    return cls(url, media_type=media_type, identifier=mended(name) if name else None)


def input_with_files(root: BaseNode[Any], parts: Sequence[Any]) -> Any:
    """The list of text and files, or its only item if the first node takes that."""
    for given in [list(parts), *(parts if len(parts) == 1 else ())]:
        with suppress(UsageError):
            return fitted_input(root, given)
    raise UsageError(
        f"{root.name!r} takes a {Converter(input_type_of(root))}, which this input with attachments is not. "
        "To take text and files, annotate the first node's input as `str | list[pydantic_ai.UserContent]`."
    )


def _media_type(whose: str, name: str, given: str | None) -> str:
    found = (given or "").partition(";")[0].strip().lower()
    if found in ("", "application/octet-stream"):  # The latter is a browser's word for "unknown".
        with suppress(ValueError):  # pydantic-ai's table of extensions is the same on every machine, unlike Python's.
            found = ai.DocumentUrl(f"file{PurePosixPath(mended(name)).suffix.lower()}").media_type
    found = _SAME_AS.get(found, found)
    if found in _KNOWN or found.startswith("text/") or found in TEXT_TYPES:
        return found
    cause = f"has the type {found[:80]!r}, which models do not read" if found else "has no known type or extension"
    raise UsageError(
        f"{whose} {cause}. Attach text, a PDF, a Word, Excel or PowerPoint file, an image (PNG, JPEG, GIF or WebP), "
        "audio or video. If it is one of those, give its media type."
    )
