"""ratoon's own classes open under the module names that they had when they were stored."""

import pytest

from ratoon import Event, Question, RunResult, UnsupportedValue, Usage
from ratoon.testing import ToolCall
from ratoon.values.codec import decode, encode
from ratoon.values.sameness import same_value

# Release 0.1.0 wrote these bytes.
RESULT = (
    b"\x92\xc7\x1d#ratoon.core.results:RunResult\x88\xa9thread_id\xa1t\xa6status\xa6paused\xa6output\xc0\xa5state\x80"
    b"\xa9questions\x91\x92\xc7\x1c#ratoon.core.results:Question\x87\xa2id\xa1q\xa4path\xa3a/b\xa7message\xa3OK?"
    b"\xa7payload\xc0\xa6schema\xc0\xa7changed\xc0\xa8deadline\xc0\xa5usage\x92\xc7\x19#ratoon.core.results:Usage\x83"
    b"\xa8requests\x01\xacinput_tokens\x02\xadoutput_tokens\x03\xa5error\xc0\xa7wake_at\xc0"
)
TOOL_CALL = b"\x92\xc7\x1d#ratoon.testing.calls:ToolCall\x82\xa4name\xa3add\xa4args\x81\xa1a\x01"
EVENT = b"\x92\xc7\x19#ratoon.core.outputs:Event\x84\xa6output\x01\xa5state\xc0\xa5route\xc0\xa7message\xc0"
STATE_WRITE = b"\x92\xc7\x1b#ratoon.core.tree:StateWrite\x83\xa3key\xa1k\xa5value\x01\xa4adds\xc2"


@pytest.mark.parametrize(
    ("stored", "value"),
    [
        (RESULT, RunResult("t", "paused", questions=[Question("q", "a/b", "OK?", None, None)], usage=Usage(1, 2, 3))),
        (TOOL_CALL, ToolCall("add", {"a": 1})),
        (EVENT, Event(output=1)),
    ],
    ids=["result", "tool call", "event"],
)
def test_a_public_class_opens_wherever_it_lives_and_is_the_same_input(stored, value):
    assert decode(stored) == value
    assert same_value(stored, encode(value))


def test_a_class_that_is_only_returned_opens_too():
    write = decode(STATE_WRITE)
    assert (type(write).__name__, write.key, write.value, write.adds) == ("StateWrite", "k", 1, False)


def test_a_class_of_another_package_is_not_taken_for_the_one_of_ratoon():
    with pytest.raises(UnsupportedValue, match="no such class is loaded"):
        decode(EVENT.replace(b"ratoon.core", b"racoon.core"))
