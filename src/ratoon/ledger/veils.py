"""The steps of a tool are recorded before `after_tool` has seen its result, so their values are shown to nobody.

The tool's call has a `job` from its start. It loses that only if the hooks leave the result as it is.
"""

from ratoon.ledger.recorded import MODEL_REQUEST, Recorded


def veils_its_steps(name: str, job: bytes | None) -> bool:
    return job is not None and name != MODEL_REQUEST


def awaits_review(call: Recorded) -> bool:
    """Whether the hooks have not begun, as for a tool that returned after it was cancelled. Only its undo gets that."""
    return veils_its_steps(call.name, call.job) and not call.job


def is_veiled(call: Recorded) -> bool:
    """A question is not, since somebody has to answer it."""
    above = None if call.built_in else call.parent
    while above and not veils_its_steps(above.name, above.job):
        above = above.parent
    return above is not None
