"""Gives the old and the new result of a turn to evaluators of pydantic-evals."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any

from pydantic_evals.evaluators import EvaluatorContext, GEval, LLMJudge, StructuredJudge
from pydantic_evals.online import run_evaluators
from pydantic_evals.otel.span_tree import SpanNode, SpanTree

from ratoon.engine.policies.code_digest import code_digest
from ratoon.errors import UsageError
from ratoon.testing.paid_work import PaidWork
from ratoon.testing.past import PastTurn
from ratoon.testing.rerun_results import RerunTurn, TurnResult
from ratoon.values.json.outward import or_why_not, revealed
from ratoon.values.packing import pack

_JUDGES = (LLMJudge, StructuredJudge, GEval)


@dataclass(frozen=True)
class Score:
    """A side that did not complete has None. So has one that the evaluator did not score, or on which it failed."""

    name: str
    old: bool | float | str | None = None
    new: bool | float | str | None = None
    reason: str | None = None
    """What the evaluator said of the new result."""
    error: str | None = None


class _EvaluatorFailed(Exception):
    pass


class Scorer:
    def __init__(self, evaluators: Any, paid: PaidWork) -> None:
        if not isinstance(evaluators, list | tuple) or not all(map(_is_evaluator, evaluators)):
            raise UsageError(
                "`evaluators` is a list of pydantic-evals' evaluators, or of functions that take its "
                f"EvaluatorContext, such as `[LLMJudge('It is polite.')]`, not {evaluators!r}."
            )
        self._evaluators: Sequence[tuple[Any, bytes]] = [(each, _digest(each)) for each in evaluators]
        self._paid = paid

    async def scores(self, thread_id: str, past: PastTurn, turn: RerunTurn) -> list[Score]:
        found: list[Score] = []
        for evaluator, digest in self._evaluators if turn.old.status == "completed" else ():
            try:
                old = await self._scored(evaluator, digest, thread_id, past, turn, turn.old)
                is_done = turn.new.status == "completed"
                new = await self._scored(evaluator, digest, thread_id, past, turn, turn.new) if is_done else {}
            except _EvaluatorFailed as failed:
                found.append(Score(failed.args[0], error=failed.args[1]))
                continue
            for name in {**old, **new}:
                taken = sum(each.name.partition("#")[0] == name for each in found)
                shown = f"{name}#{taken + 1}" if taken else name
                found.append(Score(shown, old.get(name, [None])[0], *new.get(name, [None])))
        return found

    async def _scored(
        self, evaluator: Any, digest: bytes, thread_id: str, past: PastTurn, turn: RerunTurn, side: TurnResult
    ) -> dict[str, list[Any]]:
        """By name, each score and its reason."""

        async def evaluate() -> dict[str, list[Any]]:
            results, failures = await run_evaluators([evaluator], _context(thread_id, past, turn, side))
            if failures:
                raise _EvaluatorFailed(failures[0].name, failures[0].error_message)
            return {each.name: [each.value, each.reason] for each in results}

        # A judge sees only the texts, so an output that has not changed cannot lose by the judge's own whims.
        seen = [side.output] if isinstance(evaluator, _JUDGES) else [side.output, side.tools, side.usage, side.seconds]
        key = pack([digest, thread_id, turn.number, revealed([turn.input, turn.old.output, *seen], by_alias=False)])
        scores: dict[str, list[Any]] = (await self._paid.once(sha256(key).digest(), evaluate))[0]
        return scores


def _is_evaluator(given: object) -> bool:
    return not isinstance(given, type) and (callable(given) or hasattr(given, "evaluate_async"))


def _digest(evaluator: Any) -> bytes:
    """A judge's model object changes as it is used."""
    if isinstance(evaluator, _JUDGES):
        return code_digest(vars(evaluator.as_spec()), strict=False)
    return code_digest(evaluator, getattr(type(evaluator), "evaluate", None), strict=False)


def _context(thread_id: str, past: PastTurn, turn: RerunTurn, side: TurnResult) -> EvaluatorContext[Any, Any, Any]:
    usage = side.usage
    metrics = {name: getattr(usage, name) for name in ("requests", "input_tokens", "output_tokens", "cost")}
    return EvaluatorContext(
        name=thread_id,
        inputs=turn.input,
        metadata={"thread_id": thread_id, "turn": turn.number, "user": past.user, "labels": dict(past.labels)},
        expected_output=turn.old.output,
        output=side.output,
        duration=side.seconds,
        _span_tree=_spans(side),
        attributes={"tools": side.tools},
        metrics={name: value for name, value in metrics.items() if value is not None},
    )


def _spans(side: TurnResult) -> SpanTree:
    """Evaluators such as ToolCorrectness look for an agent's span, and those of its tools."""
    spans: list[tuple[str, dict[str, Any]]] = [("invoke_agent", {"gen_ai.operation.name": "invoke_agent"})]
    for tool in side.tools:
        arguments = json.dumps(or_why_not(tool.args))
        spans += [
            (f"execute_tool {tool.name}", {"gen_ai.tool.name": tool.name, "gen_ai.tool.call.arguments": arguments})
        ]
    tree, start = SpanTree(), datetime.fromtimestamp(0, UTC)
    times = [start + timedelta(microseconds=at) for at in range(len(spans))]
    tree.add_spans(
        [
            SpanNode(
                name=name,
                trace_id=1,
                span_id=at + 1,
                parent_span_id=1 if at else None,
                start_timestamp=times[at],
                end_timestamp=times[at or -1],
                attributes=attributes,
            )
            for at, (name, attributes) in enumerate(spans)
        ]
    )
    return tree
