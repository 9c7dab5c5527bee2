import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratoon import StoreError
from ratoon.values.codec import decode, encode
from ratoon.values.copies import copy_of, unchanged
from ratoon.values.fingerprint import difference, fingerprint

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
leaves = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.dates(),
    st.datetimes(), st.timedeltas(), st.uuids(), st.decimals(allow_nan=False),
)  # fmt: skip
keys = leaves | st.tuples(leaves) | st.frozensets(leaves, max_size=3)
values = st.recursive(
    keys | st.sets(keys, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=10,
)


def typed(value):
    if isinstance(value, dict):
        return dict, [typed(pair) for pair in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(typed(item)) for item in value)
    return type(value), list(map(typed, value)) if isinstance(value, list | tuple) else repr(value)


@seeded
@given(values)
def test_a_value_comes_back_with_its_types_and_its_fingerprint(value):
    back = decode(encode(value))
    assert typed(back) == typed(copy_of(value)) == typed(value)
    assert fingerprint(encode(back)) == fingerprint(encode(value))
    assert unchanged(back, value)


@seeded
@given(st.dictionaries(keys, leaves))
def test_the_order_of_a_dict_is_not_in_its_fingerprint(value):
    assert fingerprint(encode(value)) == fingerprint(encode(dict(reversed(value.items()))))


def test_values_that_differ_only_in_type_or_order_have_other_fingerprints():
    alike = [1, 1.0, True, "1", b"1", [1], (1,), {1}, frozenset({1}), [1, 2], [2, 1], {1: 1}, {"1": 1}]
    assert len({fingerprint(encode(value)) for value in alike}) == len(alike)


def test_a_fingerprint_does_not_depend_on_those_taken_before():
    alike = [{one: "a", 2: "b"} for one in (1, True, 1.0)]
    assert len({fingerprint(encode(value)) for value in alike}) == len(alike)


def test_a_difference_points_at_the_place():
    assert difference("input", encode({"a": [1, 2]}), encode({"a": [1, 3]})) == "input['a'][1] was 2 and is now 3"


@pytest.mark.parametrize("blob", [b"", b"\xc1", encode((1, 2))[:-1], b"\xd4\x63\x00"])
def test_damaged_bytes_are_a_store_error(blob):
    with pytest.raises(StoreError, match="damaged"):
        decode(blob)
