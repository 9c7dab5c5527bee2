"""Values, records, state and matching. Nothing here does I/O."""
