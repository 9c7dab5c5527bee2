"""A workflow on a timetable."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, tzinfo
from typing import Any

from ratoon.errors import UsageError
from ratoon.nodes.function import as_node


@dataclass(frozen=True, eq=False)
class Schedule:
    """Starts a thread at each tick of a cron expression, once however many workers there are::

        nightly = Schedule(report, "0 3 * * *", "yesterday", timezone="Europe/Berlin")

    Without `timezone` it is in UTC. A time that the clocks skip or repeat fires once.
    Workers find the schedules at the top level of their app. A tick's thread is `<name>-<its time in UTC>`, and
    `name` is the workflow's unless you give one.
    """

    workflow: Any
    cron: str
    node_input: Any = None
    _: KW_ONLY
    state: Mapping[str, Any] | None = None
    name: str = ""
    timezone: str | tzinfo = UTC

    def __post_init__(self) -> None:
        object.__setattr__(self, "workflow", as_node(self.workflow))
        object.__setattr__(self, "name", self.name or self.workflow.name)
        if not isinstance(self.cron, str):
            raise UsageError(f'A schedule takes a cron expression such as "0 3 * * *", not {self.cron!r}.')
        if fault := _fault_of(self.cron):
            raise UsageError(
                f'The schedule {self.name!r} has {self.cron!r}, {fault}. Write five fields, such as "0 3 * * *": '
                "minute, hour, day of the month, month and day of the week."
            )
        _ = self.zone  # A wrong one is refused where it is written.

    @property
    def zone(self) -> tzinfo:
        if self.timezone in (UTC, "UTC"):
            return UTC
        from datetime import timezone
        from zoneinfo import ZoneInfo

        if isinstance(self.timezone, timezone):
            return self.timezone
        try:
            return ZoneInfo(str(self.timezone))  # By its name, since a zone of pytz's cannot tell repeated hours apart.
        except (KeyError, ValueError, OSError):
            raise UsageError(
                f"The schedule {self.name!r} has the timezone {self.timezone!r}, which this machine does not know. "
                'Write a name such as "Europe/Berlin". If it is one, install the package `tzdata`.'
            ) from None


def _fault_of(cron: str) -> str | None:
    """procrastinate's worker ends, with all its other work, when a schedule has no next tick or no previous one."""
    try:
        from croniter import CroniterBadDateError, CroniterError, croniter
    except ImportError:
        return None  # It comes with the PostgreSQL extra, without which nothing fires a schedule.
    try:
        ticks = croniter(cron)
        if len(cron.split()) > 6:
            return "which names a year, and so runs out"
        ticks.get_next()
        ticks.get_prev()
    except CroniterBadDateError:
        return "a date that never comes"
    except CroniterError:
        return "which is no cron expression"
    return None
