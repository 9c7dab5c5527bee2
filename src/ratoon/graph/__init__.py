"""Edges, their checks, and what runs next. Nothing here does I/O."""
