"""What every store does. Its methods are plain and never wait for a lock; `Committer` does the waiting."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypedDict, Unpack
from weakref import WeakValueDictionary

from ratoon.errors import RatoonError, ThreadBusy, ThreadNotFound
from ratoon.ledger.records import ENDED, NO_TAGS, Row, Status, Tags
from ratoon.stores.subscribers import Subscribers
from ratoon.values.large import Large, pack_apart, unpack_with

Durability: TypeAlias = Literal["power", "process"]
Job: TypeAlias = Callable[[], Any]
Committed: TypeAlias = tuple[dict["Lease", RatoonError], list[Any]]
"""The leases whose batches were left out, each with the reason, and the results of the jobs."""
StandIn: TypeAlias = Callable[[bytes, int, int, Sequence[Large]], Large]
"""Stands for a large value, given its digest, the first byte and the length of its msgpack, and its parts."""
Merge: TypeAlias = Callable[[Mapping[str, bytes]], Mapping[str, bytes]]
"""Gives the new values of some keys of memory, from those that are stored."""
DUE_AT_ONCE = 1000
APP = b""
"""Who holds the memory that is no user's."""


class Locked(Exception):
    """The store cannot be used this instant, and nothing was changed. Try again soon."""


class Head(NamedTuple):
    """A summary of a thread's ledger, for lists."""

    status: Status = "running"
    turn: int = 0
    """The seq of the latest `TurnStarted`. 0 means that the thread does not exist yet."""
    questions: int = 0
    tokens: int = 0
    wake_at: float | None = None
    """When somebody should run it next: at its next deadline or, if it was submitted, at 0."""
    seen: int = 0
    """How many items of mail its last executor knew of."""
    caller: int | None = None
    """If it runs one queued call of another thread, that thread's key."""
    misfit: str | None = None
    """Why the last worker that tried could not replay it, while it waits for one with other code."""
    tried_by: str = ""
    """The names of the workers that could not, with spaces between them."""
    addressed: str = ""
    """The roles that its open questions are addressed to, as `listed_roles` gives them. While it runs, perhaps more."""

    def handed_on(self) -> "Head":
        """Due at once, for any worker: those that could not replay it may try again."""
        return self._replace(status="running", wake_at=0.0, misfit=None, tried_by="")


def listed_roles(roles: Iterable[str | None]) -> str:
    return "".join(f"\n{role}\n" for role in sorted({role for role in roles if role}))


def roles_in(listed: str) -> list[str]:
    return [role for role in listed.split("\n") if role]


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """A thread, as lists show it. Times are seconds since the epoch."""

    thread_id: str
    key: int
    """Its number in this store. Later threads have higher ones."""
    workflow: str
    created_at: float
    updated_at: float
    head: Head
    posted: int = 0
    """How many items of mail it has had."""
    queued: int = 0
    """How many of them are inputs that wait to become turns."""
    tags: Tags = field(default=NO_TAGS, hash=False)

    @property
    def user(self) -> str | None:
        return self.tags.user

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.tags.labels)

    @property
    def status(self) -> Status:
        return self.head.status

    @property
    def has_ended(self) -> bool:
        """Whether its latest turn is over."""
        return self.head.status in ENDED

    @property
    def is_between_turns(self) -> bool:
        """Whether a queued input is all that is left for somebody to begin."""
        return self.queued > 0 and self.has_ended

    @property
    def is_under_way(self) -> bool:
        """Whether it goes on without a resume."""
        return self.head.status in ("running", "paused")

    @property
    def is_handed_on(self) -> bool:
        """Whether it was left for a worker, at `updated_at`, and none has begun with it since."""
        return self.is_under_way and self.head.wake_at == 0

    @property
    def waits_for(self) -> str | None:
        """The worker that it needs and has not found yet, in words."""
        if self.head.misfit is not None:
            return f"a worker with other code. {self.head.misfit}"
        return f"a worker that has {self.workflow!r}." if self.is_handed_on else None

    @property
    def has_news(self) -> bool:
        """Whether it has mail that no executor has seen."""
        return self.posted > self.head.seen

    def is_due(self, by: float) -> bool:
        """Whether mail, or a timer up to that time, gives it something to do."""
        return self.has_news or (self.head.wake_at is not None and self.head.wake_at <= by)

    def status_at(self, now: float) -> Status:
        """A thread that is due counts as running, since a worker is about to take it up."""
        return "running" if self.is_between_turns or (self.status == "paused" and self.is_due(now)) else self.status


class ThreadFilter(TypedDict, total=False):
    status: Status | None
    at: float
    """With a time, `status` is compared with each thread's `status_at` that time."""
    workflow: str | None
    asking: bool
    search: str | None
    """Text that the id contains, whatever the case of its ASCII letters."""
    before: int | None
    user: str | None
    labels: Mapping[str, str] | None
    to: str | None
    """A role that an open question is addressed to."""


class Lease(NamedTuple):
    """Ownership of a thread. Each new owner has a higher epoch, and only the latest can write."""

    thread: ThreadInfo
    epoch: int


class Snapshot(NamedTuple):
    """The state after the turn that ended at `seq`, or a checkpoint of a pause there. It saves reading the ledger."""

    seq: int
    state: bytes
    large: tuple[Large, ...] = ()
    """The large values that `state` has holes for. It shares them with the ledger."""

    @classmethod
    def of(cls, seq: int, content: object) -> "Snapshot":
        state, large = pack_apart(content)
        return cls(seq, state, tuple(large))

    def content(self) -> Any:
        return unpack_with(self.state, self.large, use_list=False)


class Batch(NamedTuple):
    """What one thread adds to a commit."""

    lease: Lease
    seq: int
    """That of the last record."""
    records: list[Row]
    head: Head | None = None
    snapshot: Snapshot | None = None
    release: bool = False
    consumed: Sequence[int] = ()
    """The numbers of the mail that the records have used."""
    requests: Sequence[tuple[str, int]] = ()
    """Request ids, each with the seq of the turn that it began."""
    returned: Sequence[tuple[int, Row]] = ()
    """Mail that was used, and is put back under its number."""
    reply: tuple[int, Row] | None = None
    """Mail for another thread, by its key."""
    tags: Tags | None = None
    dequeued: int = 0
    """How many queued inputs are among the mail that it has used."""

    @property
    def has_extras(self) -> bool:
        """Whether it changes anything besides the ledger."""
        return any(self[3:])


class Sent(Protocol):
    """A commit that is on its way."""

    def wait(self, seconds: float | None) -> bool:
        """Whether it is known to be committed. Unless it is, wait once more without a limit."""


@dataclass(slots=True)
class Claim:
    """The job that takes a thread. A store need not sync it: after a power cut no owner is left to be fenced off."""

    store: "Store"
    thread_id: str
    workflow: str | None

    def __call__(self) -> Lease:
        return self.store.claim(self.thread_id, self.workflow)


class Store(ABC):
    """The threads of any number of workflows. Pass `runner.store` to another runner to share it."""

    quick = True
    """Whether a commit is short enough to make on the event loop, which saves the hop to a thread."""
    remote = False
    """Whether even a read waits for a network."""
    has_workers = False
    """Whether something wakes its threads when their timers or their mail are due."""
    has_app_memory = False
    """Whether it had any `app:` keys when a thread was last claimed. It saves every turn a look."""

    executor: Executor | None = None
    """The threads on which to wait for it, if not the event loop's own."""

    def __init__(self) -> None:
        self.subscribers = Subscribers()
        self.read_before: WeakValueDictionary[bytes, Large] = WeakValueDictionary()
        """By digest, the large values that it has read and that something still holds, as a chat does its files."""
        self.left_with_queue: set[int] = set()
        """The threads that a commit has just let go with inputs queued. It saves every owner a look."""

    def expect_workers(self) -> None:
        """From now on, whoever waits for a thread waits through its short sleeps, since a worker will wake it."""
        self.has_workers = True

    def exists(self) -> bool:
        """False if a write would have to make it first."""
        return True

    def wipe(self) -> None:
        """`shrink`, and leaves as little in the files of what was deleted as it can. It waits, so give it a thread."""
        self.shrink()

    def term(self) -> int:
        """Where ownership can run out, this changes whenever it may have, and is 0 while that is so."""
        return 1

    def send(self, batch: Batch) -> Sent | None:
        """Starts a commit without waiting, if it is likely to be quick. If it is not committed, `commit` follows."""
        return None

    def commit_claims(self, jobs: Sequence[Job], claims: Sequence[Claim]) -> Committed:
        """The same as `commit`, where each job makes one of the claims."""
        return self.commit((), jobs)

    @abstractmethod
    def commit(self, batches: Sequence[Batch], jobs: Sequence[Job] = ()) -> Committed:
        """Writes the batches and then runs the jobs, all or nothing.

        A batch is left out if its lease is no longer the latest, or if the ledger does not end where it begins.
        """

    @abstractmethod
    def claim(self, thread_id: str, workflow: str | None) -> Lease:
        """A job: takes ownership of a thread. If a workflow is named, makes the thread where there is none."""

    @abstractmethod
    def abandon(self, lease: Lease) -> None:
        """Gives up a thread without writing, when no commit can be counted on to do it."""

    @abstractmethod
    def find(self, thread_id: str) -> ThreadInfo | None: ...

    @abstractmethod
    def read(self, key: int, after: int) -> list[Row]:
        """A thread's records with a seq above `after`."""

    @abstractmethod
    def snapshot(self, key: int) -> Snapshot | None: ...

    def read_lazily(self, key: int, after: int, stand_in: StandIn) -> list[Row]:
        """`read`, but a store that keeps large values apart leaves them where they are."""
        return self.read(key, after)

    def snapshot_lazily(self, key: int, stand_in: StandIn) -> Snapshot | None:
        return self.snapshot(key)

    def large(self, key: int, digests: Sequence[bytes]) -> dict[bytes, bytes]:
        """The msgpack of values that were left so, by their digests."""
        return {}

    @abstractmethod
    def threads(self, *, limit: int = 50, **only: Unpack[ThreadFilter]) -> list[ThreadInfo]:
        """The newest threads whose key is below `before`. With `asking`, those that have open questions."""

    @abstractmethod
    def post(self, key: int, items: Sequence[Row], expected: int | None) -> int:
        """A job: adds mail, and returns the first item's number.

        It returns 0 and adds nothing if the thread is gone, or has not had exactly `expected` items before.
        """

    @abstractmethod
    def mail(self, key: int, after: int) -> list[tuple[int, Row]]:
        """A thread's unused mail with a number above `after`."""

    @abstractmethod
    def posted(self, keys: Sequence[int]) -> dict[int, int]:
        """How many items each of these threads has had, for those that have had any."""

    @abstractmethod
    def due(self, now: float, after: int = 0, limit: int = DUE_AT_ONCE) -> list[ThreadInfo]:
        """The oldest threads with a key above `after` that count as running `now`, and have no living owner."""

    @abstractmethod
    def calls_of(self, key: int) -> list[ThreadInfo]:
        """The threads that run a thread's queued calls, and theirs in turn, oldest first."""

    @abstractmethod
    def request(self, key: int, request_id: str) -> int:
        """The seq of the turn that the request began, or 0."""

    @abstractmethod
    def cached(self, key: bytes, now: float) -> bytes | None: ...

    @abstractmethod
    def cache(self, key: bytes, node: str, entry: bytes, expires: float | None, user: str | None = None) -> None:
        """A job."""

    @abstractmethod
    def memory(self, user: str | None) -> dict[str, bytes]:
        """The state keys that the app and that user hold, with their values."""

    @abstractmethod
    def users_with_memory(self) -> list[str]: ...

    @abstractmethod
    def remember(self, user: str | None, keys: Sequence[str], merge: Merge, batch: Batch | None) -> None:
        """A job: writes what `merge` makes of those keys of memory, and the batch. It raises if that is fenced off."""

    @abstractmethod
    def forget(self, user: str) -> None:
        """A job: removes a user's memory, and the cached results that their threads made.

        What is left of threads whose first turn never began goes too, since nothing says whose they were.
        """

    @abstractmethod
    def evict(self, node: str | None) -> int:
        """A job: removes the cached results of the nodes with that name, or all, and counts them."""

    @abstractmethod
    def delete(self, thread_id: str) -> None:
        """A job. It refuses a thread that has an owner. The threads of its queued calls go too, owned or not."""

    @abstractmethod
    def prune(self, cutoff: float, workflow: str | None, now: float) -> int:
        """A job: deletes some of the threads that ended before `cutoff`, and what has expired in the cache.

        The thread of a queued call goes when its caller does, or is gone, however it stands itself.
        """

    @abstractmethod
    def rewrite(self, thread: ThreadInfo, records: list[Row], snapshot: Snapshot, calls: Sequence[int]) -> int:
        """A job: replaces all of a thread's records. It refuses one that has an owner, and leaves one that has more.

        `calls` are the keys of queued calls' threads that go with the old records. Returns how many threads went.
        """

    @abstractmethod
    def shrink(self) -> None:
        """Gives back the space of what was deleted."""

    def is_in_format_1(self) -> bool:
        """Finds out on a connection of its own, since opening the store would migrate it."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Frees what the store holds open. Using it again opens it again."""


def name_of(thread_id: str) -> bytes:
    return thread_id.encode("utf-8", "surrogatepass")


def holder_of(key: str, user: str | None) -> bytes:
    return name_of(user) if user is not None and key.startswith("user:") else APP


def thread_id_of(name: bytes) -> str:
    return name.decode("utf-8", "surrogatepass")


def attempt(job: Job) -> Any:
    """A job's result or, if it refuses, its error. A job refuses before it writes, so the commit goes on."""
    try:
        return job()
    except RatoonError as refusal:
        return refusal


def busy(thread_id: str) -> ThreadBusy:
    return ThreadBusy(
        f"The thread {thread_id!r} is being run by another executor. Wait for it to pause or end. "
        "If that process dies, resume works at once on its machine, and elsewhere when its lease runs out."
    )


def taken_over(lease: Lease) -> ThreadBusy:
    return ThreadBusy(f"Another executor has taken over the thread {lease.thread.thread_id!r}. This one stopped.")


def not_found(thread_id: str, store: Store) -> ThreadNotFound:
    return ThreadNotFound(f"There is no thread {thread_id!r} in {store}. `ratoon ls` lists the threads.")
