"""`google.genai`'s `Content`, which is how ADK's programs write a message. The library is never imported for it."""

from typing import Any


def is_content(value: Any) -> bool:
    return type(value).__name__ == "Content" and type(value).__module__ == "google.genai.types"


def text_of(content: Any) -> str | None:
    """None if it holds more than text, which must not be dropped."""
    texts = [part.text for part in content.parts or ()]
    return None if None in texts else "".join(texts)
