"""What `--attach` names, as pydantic-ai's files and URLs."""

import os
import re

from ratoon.agents.attachments import Attachment, file_attachment, url_attachment
from ratoon.cli.parsing.files import file_bytes


def attachment(given: str) -> Attachment:
    """A path or a URL. As with curl, `;type=image/png` may follow it."""
    typed = re.fullmatch(r"(.+);type=([\w.+-]+/[\w.+-]+)", given, re.DOTALL)
    place, media_type = typed.groups() if typed else (given, None)
    whose = f"--attach {place}"
    if re.match(r"[a-zA-Z][\w+.-]+://", place):
        return url_attachment(whose, place, None, media_type)
    path = place if os.path.lexists(place) else os.path.expanduser(place)
    data = file_bytes(whose, path, "Attach a smaller file, or its URL.")
    return file_attachment(whose, data, os.path.basename(path), media_type)
