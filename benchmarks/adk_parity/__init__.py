"""Runs the same small workflows on Google ADK and on ratoon, and compares what comes of them.

    uv run --with google-adk==2.17.1 python -m benchmarks.adk_parity [NAME ...]

It fails if a case differs that should not, or if a difference is not the one that docs/migrating.md describes.
"""
