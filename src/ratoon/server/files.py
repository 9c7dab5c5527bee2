"""Files that a client sends: attachments, and those in an input, an answer or state.

pydantic-ai downloads a URL where the provider does not. It refuses private addresses, after DNS and at each redirect,
unless the URL's `force_download` is "allow-local". So a client must never get to set that.
"""

import json
from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from ratoon.errors import UsageError
from ratoon.server import shapes
from ratoon.values.json.files import described, map_files

if TYPE_CHECKING:
    from ratoon.agents.attachments import Attachment


def attachment(whose: str, sent: shapes.FileData | shapes.FileLink) -> "Attachment":
    from ratoon.agents.attachments import file_attachment, url_attachment  # It imports pydantic-ai, which is slow.

    if isinstance(sent, shapes.FileData):
        return file_attachment(whose, _decoded(whose, sent.data), sent.name, sent.media_type)
    header, _, data = sent.url.partition(",")
    if header.startswith("data:") and header.endswith(";base64"):
        return file_attachment(whose, _decoded(whose, unquote(data)), sent.name, sent.media_type or header[5:])
    link = url_attachment(whose, sent.url, sent.name, sent.media_type)
    if _is_private(urlsplit(link.url).hostname or ""):  # Said now, and not by a turn that fails.
        raise UsageError(f"{whose} has a private address. Give a public URL, or send the file's data.")
    return link


def _decoded(whose: str, text: str) -> bytes:
    try:
        return b64decode("".join(text.split()), altchars=b"-_", validate=True)
    except ValueError as error:
        raise UsageError(f"{whose} is not valid base64: {error}.") from None


def _is_private(host: str) -> bool:
    with suppress(ValueError):
        return not ip_address(host).is_global
    return host.rstrip(".").rpartition(".")[2] == "localhost"


async def received(sent: Any, what_was_shown: Callable[[], Awaitable[Any]]) -> Any:
    """JSON from a client. A file that it was shown without its bytes, and sends back, has them again."""
    privileged, files = [each for each in _objects(sent) if _is_privileged(each)], list[Any]()
    with suppress(RecursionError):  # The limit on depth refuses it later.
        map_files(sent, files.append)
    descriptions = [file for file in files if "data" not in file]
    if not (privileged or descriptions):
        return sent
    shown = await what_was_shown()
    own = [each for each in _objects(shown, in_text=False) if _is_privileged(each)]
    if any(each not in own for each in privileged):
        raise UsageError(
            "A client's file URL must be http:// or https://, and cannot have force_download=allow-local. "
            "Nor can a file be named by its id at a provider."
        )
    data: dict[str, str] = {}
    map_files(shown, lambda file: data.setdefault(described(file)["digest"], file.get("data", "")))

    def whole(file: dict[str, Any]) -> dict[str, Any]:
        if "data" in file:
            return file
        if not data.get(file["digest"]):
            raise UsageError(f"The thread shows no file with the digest {file['digest'][:40]!r}. Send its `data`.")
        rest = {key: item for key, item in file.items() if key not in ("size", "digest")}
        return {"data": data[file["digest"]], **rest}

    return map_files(sent, whole) if descriptions else sent


def _is_privileged(plain: dict[str, Any]) -> bool:
    """Whether, as one of pydantic-ai's files, it would be read with the server's network or account."""
    if plain.get("force_download") == "allow-local" or plain.get("kind") == "uploaded-file":
        return True
    is_link = plain.get("kind") in ("image-url", "audio-url", "video-url", "document-url")
    return is_link and not str(plain.get("url")).lower().startswith(("http://", "https://"))


def _objects(plain: Any, *, in_text: bool = True) -> Iterator[dict[str, Any]]:
    """Text is looked into as well, since a node that takes a model takes its JSON too."""
    queue = [plain]
    for item in queue:
        if isinstance(item, dict):
            yield item
            queue += item.values()
        elif isinstance(item, list):
            queue += item
        elif in_text and isinstance(item, str) and item.lstrip()[:1] in ("{", "["):
            with suppress(ValueError, RecursionError):
                queue.append(json.loads(item))
