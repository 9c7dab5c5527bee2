"""Where sync nodes run. The pool is wider than asyncio's own, whose few threads would cap a fan-out."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache


@cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(128, thread_name_prefix="ratoon")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)
