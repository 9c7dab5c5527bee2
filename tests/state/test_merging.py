import pytest

from ratoon import StateConflict, UsageError
from ratoon.graph.versions import Version, merged
from ratoon.ledger.writes import Write
from ratoon.state.cells import EMPTY, values_of
from ratoon.state.schema import OPEN
from ratoon.state.scope import Scope
from ratoon.values.codec import Encoder, encode


def written(**values):
    return [Write(key, encode(value)) for key, value in values.items()]


def after(version, **values):
    return version.after(written(**values), OPEN)


BASE = after(Version(EMPTY), x=0, y=0)


def test_a_branch_that_only_inherited_a_value_does_not_undo_a_write():
    left, right = after(BASE, x=1), after(after(BASE, y=1), y=2)
    for versions in ([left, right], [right, left], [BASE, merged([left, right], OPEN), left]):
        version = merged(versions, OPEN)
        assert values_of(version.cells) == {w.key: w.value for w in version.writes()} == {"x": 1, "y": 2}


def test_parallel_writes_conflict_unless_the_merge_is_only_for_show():
    versions = [after(BASE, x=1), after(BASE, x=2)]
    with pytest.raises(StateConflict):
        merged(versions, OPEN)
    assert merged(versions, OPEN, strict=False).cells["x"].value == 2


def test_a_scope_hands_back_the_last_value_of_each_key_that_changed():
    scope = Scope(after(BASE, read=[1], changed=[1]).cells, OPEN, Encoder(), "n@1")
    scope["x"] = 1
    scope["x"] = 2
    scope["changed"].extend(scope["read"])
    assert {w.key: w.value for w in scope.writes()} == {"x": 2, "changed": [1, 1]}


def test_a_scope_refuses_deletion_and_keys_that_are_not_text():
    scope = Scope(BASE.cells, OPEN, Encoder(), "n@1")
    with pytest.raises(UsageError, match="= None"):
        del scope["x"]
    with pytest.raises(UsageError, match="keys are strings"):
        scope[1] = 1
