"""Finds the labels of the classes in a value without decoding it. Other bytes may happen to look like one."""

import re
from collections.abc import Iterable, Iterator
from typing import cast

from ratoon.values.forms import WITH_FIELDS
from ratoon.values.large import Large, Pieced

_TAG = b"[%s](?=[\\w.\\x80-\\xff-]+:)" % re.escape(bytes(sorted(WITH_FIELDS)))
_LABELS = [
    (first, re.compile(b"%c(.{%d})%s" % (first, digits, _TAG), re.DOTALL), size)
    for first, digits, size in ((0xC7, 1, 0), (0xC8, 2, 0), (0xD6, 0, 4), (0xD7, 0, 8), (0xD8, 0, 16))
]
"""How msgpack begins an extension: a first byte, then its size unless that byte says it, then its code."""


def labels_in(data: bytes) -> Iterator[bytes]:
    for first, pattern, size in _LABELS:
        rest = data
        while first in rest and (found := pattern.search(rest)):
            if (end := found.end() + (size or int.from_bytes(found[1]))) <= len(rest):
                yield rest[found.end() : end]
            rest = rest[found.end() :].replace(rest[found.start() : end], b"")


def labels_in_large(blobs: Iterable[object]) -> set[bytes]:
    """Of the large ones, as far as they have been read from their store. What several share is searched once."""
    labels: set[bytes] = set()
    left = [(blob, False) for blob in blobs if isinstance(blob, Large)]
    for value, is_piece in left:
        if value.is_read and (is_piece or value.text is None):
            if value.labels is None:
                own = value.outside_pieces if isinstance(value, Pieced) else cast(bytes, value.text) or value.own
                value.labels = tuple(labels_in(own))
            labels.update(value.labels)
        if value.parts:
            left += [(part, False) for part in value.inner_parts]
            left += [(piece, True) for piece in value.pieces] if isinstance(value, Pieced) else []
    return labels
