"""A thread's records, and what can be read from them. Nothing here does I/O."""
