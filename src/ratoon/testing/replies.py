"""What scripted models have said during a crash check, which makes each request many times over."""

from contextvars import ContextVar
from typing import Any

given_replies: ContextVar[dict[object, Any] | None] = ContextVar("given_replies", default=None)
