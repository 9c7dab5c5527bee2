"""Runs one turn of one thread: its calls, their replay, and their waits."""
