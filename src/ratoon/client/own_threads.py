"""The service as one user has it, for whom the threads of others do not exist.

All that takes a thread's id reads it through `info`. So a thread stays hidden however its id comes in, and also if it
takes the id of a deleted one while a request waits.
"""

from typing import Any, Self

from ratoon.client.runner import Runner
from ratoon.client.service import ThreadService
from ratoon.client.threads import Threads
from ratoon.stores.protocol import ThreadInfo, not_found


class _OnlyOwn(Threads):
    _owner: str

    @classmethod
    def _view_of(cls, whole: Threads, owner: str) -> Self:
        view = cls.__new__(cls)
        vars(view).update(vars(whole), _owner=owner)
        return view

    async def info(self, thread_id: str) -> ThreadInfo:
        if (thread := await super().info(thread_id)).user != self._owner:
            raise not_found(thread_id, self.store)
        return thread

    async def _newest(self, limit: int, before: ThreadInfo | str | None, **only: Any) -> list[ThreadInfo]:
        if only.get("user") not in (None, self._owner):
            return []
        return await super()._newest(limit, before, **only | {"user": self._owner})


class _OwnRunner(_OnlyOwn, Runner):
    pass


class _OwnService(_OnlyOwn, ThreadService):
    pass


def own_threads(service: ThreadService, user: str) -> ThreadService:
    """It shares the store and the worker with `service`, and is cheap enough to make for each request."""
    view = _OwnService._view_of(service, user)
    view.runners = {name: _OwnRunner._view_of(runner, user) for name, runner in service.runners.items()}
    return view
