"""Gives each stored object one value for a new field whose default varies, such as `uuid4`, and keeps it on record.

It is done as a thread is loaded, where each value still has its place in the ledger. Two objects may have equal bytes.
The records themselves stay as they are, so the code from before the deploy can still read them.
"""

from ratoon.ledger.history import History
from ratoon.ledger.records import Fill, ValuePlace
from ratoon.ledger.writes import MESSAGES
from ratoon.values.classes.made_up import note_lasting
from ratoon.values.filling import filled, may_lack_defaults


def fill_old_objects(history: History, state: dict[str, bytes]) -> list[Fill]:
    """Changes the history, and the `state` before it. Returns what must be on record before any code sees it."""
    new: list[Fill] = []

    def lasting(place: ValuePlace, blob: bytes) -> bytes:
        if (found := filled(blob)) is None:
            return blob
        if earlier := history.fills.get(place):
            note_lasting(earlier[2])
            if (found := filled(earlier[1])) is None:  # Or else the class has gained another such field since.
                return earlier[1]
            found[1].extend(earlier[2])
        note_lasting(found[1])
        history.fills[place] = fill = place, *found
        new.append(fill)
        return found[0]

    with_objects = [blob for key, blob in state.items() if key != MESSAGES]  # That is plain data, and often the most.
    if may_lack_defaults([*with_objects, *history.values()], history.class_labels):
        history.replace_values(lasting)
        state.update({key: lasting((0, key), blob) for key, blob in state.items()})
    return new
