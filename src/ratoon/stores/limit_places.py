"""Which of the calls that wait for a node's `max_concurrency` may go on. It decides for a whole fleet, without I/O.

Calls get places in the order in which they asked. A call may also borrow a place, one borrower at a time: that of a
call of the same node above it or, if calls wait for each other's places in a circle, that of one in the circle.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Place:
    """One that a call holds, or waits for."""

    id: int
    node: int
    most: int
    """How many places the node has."""
    above: Sequence[int]
    """The places of the calls above this one, outermost first."""
    is_held: bool = False
    lender: int | None = None


def grant(places: Sequence[Place], own: set[int]) -> list[Place]:
    """Marks as held those of `own` whose turn it is, and returns them. `places` are everybody's, oldest first."""
    waiting = [place for place in places if not place.is_held]
    held = {place.id: place for place in places if place.is_held}
    lenders = {place.lender for place in held.values()}
    taken = Counter(place.node for place in held.values() if place.lender not in held)
    left = []
    for place in waiting:
        same = [above for above in place.above if above in held and held[above].node == place.node]
        if same and same[-1] not in lenders:
            lenders.add(same[-1])
            place.lender = same[-1]
        elif taken[place.node] < place.most:
            taken[place.node] += 1
        else:
            left.append(place)
            continue
        place.is_held = True  # Another process's too, which finds that out when it next looks.
    if stuck := next((place for place in _stuck(left, places) if place.id in own), None):
        idle = (each.id for each in places if each.is_held and each.node == stuck.node and each.id not in lenders)
        stuck.is_held, stuck.lender = True, next(idle)
    return [place for place in waiting if place.is_held and place.id in own]


def _stuck(waiting: list[Place], places: Sequence[Place]) -> list[Place]:
    """Those whose node's places are all held by calls which themselves have such a wait below them."""
    waiting = [place for place in waiting if place.above]
    while waiting:
        blocked = {above for place in waiting for above in place.above}
        moving = {place.node for place in places if place.is_held and place.id not in blocked}
        if len(left := [place for place in waiting if place.node not in moving]) == len(waiting):
            break
        waiting = left
    return waiting
