"""What a branch wrote from one of its steps to a later one, in a form that merges with other branches as those did."""

from ratoon.graph.versions import Version
from ratoon.ledger.writes import Write
from ratoon.state.cells import encoded


def writes_between(start: Version, end: Version) -> list[Write] | None:
    """Such that `start.after` them stands for `end`. None if no writes can."""
    found: dict[object, Write] = {}
    on_shared_read: set[str] = set()
    link = end.last
    while link is not None and link is not start.last:
        link, _, key, mark, _, increment, update, _ = link
        if increment is not None:
            found[mark] = increment
            continue
        write = found.get(key) or end.last_set(key)
        # Other branches may have that read too. Then `after` works out again whether the change rests on it.
        if is_shared := update is start.reads.get(key) and key not in start.read_alone:
            on_shared_read.add(key)
        found[key] = write.as_update() if update and not is_shared else write
    for key in on_shared_read:
        if not found[key].is_update and key in start.cells and found[key].has_value(encoded(start.cells[key])):
            return None  # It was changed and changed back, which one write does not show.
    return list(found.values())[::-1]
