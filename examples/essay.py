"""Writes an essay, and rewrites it until a second agent gives it a pass.

    ratoon run examples/essay.py "Why sugar cane regrows" --model openai:gpt-5

Kill it at any point and resume it: no finished draft or grade is paid for again.
"""

from pydantic import BaseModel, Field

from ratoon import Agent, Context, Workflow, node


class Grade(BaseModel):
    feedback: str = Field(description="What to improve, in a sentence or two.")
    passed: bool


writer = Agent("writer", "Write one paragraph on this topic: {topic}\nIf you get a draft and feedback, revise it.")
grader = Agent(
    "grader",
    "Grade the essay that you get. It passes if it is clear, correct and keeps to this topic: {topic}",
    output_schema=Grade,
)


@node(rerun_on_resume=True)
async def revise(ctx: Context, node_input: str, rounds: int = 3) -> str:
    """`--state rounds=5` allows more drafts."""
    if rounds < 1:
        raise ValueError(f"rounds is at least 1, not {rounds}.")
    ctx.state["topic"] = node_input
    notes = None
    for _ in range(rounds):
        draft = await ctx.run_node(writer, notes)
        grade = ctx.state["grade"] = await ctx.run_node(grader, draft)
        if grade.passed:
            return draft
        notes = {"draft": draft, "feedback": grade.feedback}
    return f"{draft}\n\nNo draft of {rounds} passed. The last feedback: {grade.feedback}"


essay = Workflow("essay", [("START", revise)])
