"""Fills in, once, the defaults that vary: those of fields that a class has gained since a value was stored."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from ratoon.errors import RatoonError
from ratoon.values.classes.label_search import labels_in, labels_in_large
from ratoon.values.classes.labels import Label
from ratoon.values.classes.made_up import MadeUp, collected, note_lasting
from ratoon.values.classes.objects import varies
from ratoon.values.codec import MAX_DEPTH, Encoder, decode
from ratoon.values.large import Large, unread_in
from ratoon.values.misfit import on_misfit

_encode = Encoder(2**32, MAX_DEPTH).encode


def may_lack_defaults(blobs: Sequence[bytes], known: Iterable[bytes] = ()) -> bool:
    """It is asked of all that a thread holds, so it goes by labels. `known` has those in values that are not read."""
    data = b"".join([blob for blob in blobs if not isinstance(blob, Large)])
    in_large = labels_in_large(blobs).union(known)
    return any(_may_lack(label, data) for label in labels_in(data)) or any(_may_lack(each, b"") for each in in_large)


def _may_lack(data: bytes, around: bytes) -> bool:
    try:
        shapes = (label := Label(data)).shapes()
    except (RatoonError, ValueError):
        return False
    return any(
        (label.digest != shape.digest and any(field.factory for field in shape.fields.values()))
        or any(name.encode() not in around and varies(shape, name) for name in shape.private)
        for shape in shapes
    )


def filled(blob: bytes) -> tuple[bytes, list[MadeUp]] | None:
    """The value under today's classes and what was made up for it, or None if nothing was."""
    made: list[MadeUp] = []
    collecting, listening = collected.set(made), on_misfit.set(None)
    try:
        with suppress(RatoonError):  # Whoever reads the value is told.
            is_unread = isinstance(blob, Large) and any(not each.is_text for each in unread_in([blob]))
            if is_unread or may_lack_defaults([blob]):
                value = decode(blob)
                return (_encode(value), made) if made else None
        return None
    finally:
        collected.reset(collecting)
        on_misfit.reset(listening)


def with_lasting_defaults(blob: bytes) -> bytes:
    """For a value from outside the ledger, which older code may have made, on its way into a record."""
    if not may_lack_defaults([blob]) or (found := filled(blob)) is None:
        return blob
    note_lasting(found[1])
    return found[0]
