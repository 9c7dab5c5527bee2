import datetime as dt
from collections import Counter, OrderedDict, defaultdict, deque
from zoneinfo import ZoneInfo

import pytest
from pydantic import Secret, SecretBytes, SecretStr
from pydantic_ai import BinaryContent, ImageUrl

from ratoon import UnsupportedValue
from ratoon.values.codec import decode, encode
from ratoon.values.copies import copy_of, unchanged
from ratoon.values.fingerprint import fingerprint


class Text(str):
    def __str__(self):
        return "something else"


@pytest.mark.parametrize(
    "value",
    [
        Counter("aab"),
        OrderedDict(b=1, a=(2,)),
        deque([1, [2]], maxlen=3),
        defaultdict(list, a=[1]),
        SecretStr("s"),
        SecretBytes(b"s"),
        Secret[int](4),
        ImageUrl("https://example.invalid/a", media_type="image/png"),
        BinaryContent(b"a", media_type="image/png"),
    ],
    ids=type,
)
def test_a_value_comes_back_as_it_was(value):
    back = decode(encode(value))
    assert (type(back), repr(back), back) == (type(value), repr(value), value)
    assert unchanged(copy_of(value), value)


def test_a_subclass_of_a_scalar_is_stored_as_the_base_type():
    value = {Text("a"): [Text("b"), type("Count", (int,), {})(1), type("Size", (float,), {})(1.5)]}
    assert encode(value) == encode({"a": ["b", 1, 1.5]})
    assert unchanged(value, decode(encode(value)))


@pytest.mark.parametrize("value", [Counter(a=1), OrderedDict(a=1), deque([1]), defaultdict(list, a=[1])], ids=type)
def test_a_change_to_a_copy_is_seen(value):
    copy = copy_of(value)
    copy.clear()
    assert value and not unchanged(copy, value)


def test_order_counts_only_where_the_type_says_so():
    assert fingerprint(encode(Counter("ab"))) == fingerprint(encode(Counter("ba")))
    assert fingerprint(encode(OrderedDict(a=1, b=2))) != fingerprint(encode(OrderedDict(b=2, a=1)))


def test_a_defaultdict_of_a_function_is_refused():
    with pytest.raises(UnsupportedValue, match=r"dict\(\.\.\.\)"):
        encode(defaultdict(lambda: 1))


def test_numpy_values_keep_their_items_and_types():
    np = pytest.importorskip("numpy")
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(["a", "bc"]), np.array([{"a": 1}, None]), np.zeros((0, 2))]
    arrays += [np.array([(1, 2.0)], "i4,f8"), np.array(["2027-01-01"], "M8[ns]"), np.array(3), np.array(["a"], "T")]
    for value in [*arrays, np.datetime64("2027-01-01"), np.timedelta64(3, "ns"), np.complex64(1j)]:
        back = decode(encode(value))
        assert (type(back), back.dtype, back.shape, back.tolist()) == (
            type(value),
            value.dtype,
            value.shape,
            value.tolist(),
        )
    assert encode([np.int8(1), np.float32(0.5), np.float64(2), np.True_, np.str_("a")]) == encode(
        [1, 0.5, 2.0, True, "a"]
    )
    assert decode(encode(arrays[0]), plain=True) == arrays[0].tolist()
    copy = copy_of(arrays[0])
    assert unchanged(copy, arrays[0])
    copy[0, 0] = 9
    assert not unchanged(copy, arrays[0])


def test_a_zone_of_another_library_keeps_the_moment_and_the_wall_clock():
    paris = pytest.importorskip("pytz").timezone("Europe/Paris")
    twice = dt.datetime(2027, 10, 31, 2, 30)
    moments = [paris.localize(dt.datetime(2027, 7, 1)), paris.localize(twice, True), paris.localize(twice, False)]
    back = decode(encode(moments))
    assert [each.isoformat() for each in back] == [each.isoformat() for each in moments]
    assert back[0].tzinfo is ZoneInfo("Europe/Paris")
