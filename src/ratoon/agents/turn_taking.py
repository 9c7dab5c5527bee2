"""The queue in which an agent's tools and hooks that use state wait for one another."""

import asyncio


class TurnQueue:
    """Owns the order. Whoever is first has the turn, until they leave."""

    def __init__(self) -> None:
        self._members: list[object] = []
        self._wakers: dict[object, asyncio.Event] = {}

    def join(self, member: object, *, at_front: bool = False) -> None:
        if member not in self._members:
            self._members.insert(0 if at_front else len(self._members), member)

    def overtake(self, member: object) -> None:
        """Puts it ahead of all the others of its type."""
        self.leave(member)
        alike = (at for at, each in enumerate(self._members) if type(each) is type(member))
        self._members.insert(next(alike, len(self._members)), member)

    def leave(self, member: object) -> None:
        if member in self._members:
            self._members.remove(member)
            if self._members and (waker := self._wakers.pop(self._members[0], None)):
                waker.set()

    async def take(self, member: object) -> None:
        """Joins if need be, and returns once the member is first."""
        self.join(member)
        while self._members[0] is not member:
            await self._wakers.setdefault(member, asyncio.Event()).wait()
            self.join(member)
