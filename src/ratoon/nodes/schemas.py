"""`input_schema` and `output_schema`: what a node takes and gives is validated and converted around its body.

A call is known by the input that its caller gave, so the converted one goes no further than the call's draft.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ratoon.engine.call import Call
from ratoon.engine.execution import Settings
from ratoon.engine.runnable import Body, CallSpec, Runnable
from ratoon.errors import UnsupportedValue, UsageError
from ratoon.values.codec import NONE, Encoder, decode
from ratoon.values.conversion import NodeConverter, Unfit


def with_input_schema(node: Runnable, convert: NodeConverter) -> Runnable:
    """No input is nothing to check, as behind a node that only routes."""

    def converted(blob: bytes, encoder: Encoder, where: object) -> bytes:
        if blob != NONE:
            try:
                value = convert.from_input(decode(blob))
            except Unfit as error:
                raise UsageError(f"The input of {where} does not fit its input_schema: {error}.") from None
            with suppress(UnsupportedValue):  # It fits, and a parameter's own annotation can make such a value.
                return encoder.encode(value, "The input", where)
        return blob

    def start(call: Call) -> Body:
        call.draft.set_input(converted(call.spec.input, call.execution.encoder, call))
        return node.start(call)

    def check_input(spec: CallSpec, path: str, settings: Settings) -> None:
        blob = converted(spec.input, settings.encoder, path)
        if node.check_input:
            node.check_input(replace(spec, input=blob), path, settings)

    return replace(node, start=start, check_input=check_input, takes_input=True)


def with_output_schema(node: Runnable, converter: Callable[[], NodeConverter | None]) -> Runnable:
    """`converter` is asked at each call, since an annotation may name what its module defines further down."""

    def start(call: Call) -> Body:
        if convert := converter():
            call.draft.expect_output(convert)
        return node.start(call)

    return replace(node, start=start)
