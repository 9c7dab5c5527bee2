"""A workflow's state: its cells, its schema, and each call's view of it. Nothing here does I/O."""
