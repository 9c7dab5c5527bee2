"""numpy's arrays and scalars, handled with the numpy that the program has loaded."""

import struct
import sys
from math import prod
from typing import Any

from ratoon.errors import UnsupportedValue
from ratoon.values.classes.labels import Label
from ratoon.values.classes.shapes import extends

_STRUCT_CODES = {
    "b1": "?", "i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q",
    "f2": "e", "f4": "f", "f8": "d",
}  # fmt: skip


def is_number(cls: type) -> bool:
    """Whether it is a scalar that a Python bool, int or float holds exactly."""
    kinds = ("bool_", "integer", "float16", "float32")
    return any(extends(cls, "numpy", kind) for kind in kinds) and not extends(cls, "numpy", "timedelta64")


def is_array(cls: type) -> bool:
    # A subclass, such as a masked array, holds more than its items.
    return cls is getattr(sys.modules.get("numpy"), "ndarray", None) or extends(cls, "numpy", "generic")


def split_array(value: Any) -> tuple[Any, ...]:
    numpy, dtype = sys.modules["numpy"], value.dtype
    shape = list(value.shape) if type(value) is numpy.ndarray else None
    kind = "T" if dtype.kind == "T" else numpy.lib.format.dtype_to_descr(dtype)
    return kind, shape, value.ravel().tolist() if dtype.hasobject else value.tobytes()


def build_array(_: Label, kind: Any, shape: list[int] | None, data: Any) -> Any:
    if (numpy := sys.modules.get("numpy")) is None:
        raise UnsupportedValue("A stored value is a numpy array. Import numpy before you open this thread.")
    dtype = numpy.lib.format.descr_to_dtype(kind)
    if type(data) is bytes:
        items = numpy.frombuffer(data, dtype).copy()
    else:
        items = numpy.empty(len(data), dtype)
        for index, item in enumerate(data):
            items[index] = item
    return items[0] if shape is None else items.reshape(shape)


def show_array(label: Label, kind: Any, shape: list[int] | None, data: Any) -> Any:
    """As nested lists."""
    if type(data) is bytes:
        if type(kind) is str and (code := _STRUCT_CODES.get(kind[1:])):
            data = [each for (each,) in struct.iter_unpack(kind[0].replace("|", "<") + code, data)]
        elif "numpy" in sys.modules:
            return build_array(label, kind, shape, data).astype(object if type(kind) is list else str).tolist()
    if type(data) is bytes or not data or len(data) != prod(shape or ()):
        return f"<an array of {kind}>" if data else []
    for size in reversed(shape or ()):
        data = [data[at : at + size] for at in range(0, len(data), size)]
    return data[0]
