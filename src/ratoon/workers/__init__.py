"""Running threads that somebody else has started or woken: workers, their queue, and schedules."""
