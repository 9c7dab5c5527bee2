"""A tool's undo takes back what the tool did, whatever `after_tool` makes of its result, and also if that fails.

The undo call's recorded input is shown as the tool's output. So the tool's own result comes from its `job` instead.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from ratoon.agents.finished_work import result_on_record, writes_on_record
from ratoon.engine.call import Call
from ratoon.engine.execution import Settings
from ratoon.engine.outcome import Outcome
from ratoon.engine.runnable import Runnable, UndoFunction
from ratoon.state.schema import applied


class ToolUndo:
    def __init__(self, undo: UndoFunction) -> None:
        self._undo, self.label = undo, undo.label

    def admit(self, call: Call) -> None:
        self._undo.admit(call)

    def runnable(self, settings: Settings) -> Runnable:
        node = self._undo.runnable(settings)
        return replace(node, outer_policies=(_given_the_work, *node.outer_policies))


async def _given_the_work(call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
    assert call.parent
    tool, spec = call.execution.as_last_read(call.parent.id), call.spec
    if tool and (result := result_on_record(tool)):
        writes = call.new_scope().rewritten(writes_on_record(tool)) if tool.output is None else tool.writes
        call.spec = replace(spec, input=result, cells=applied(call.parent.spec.cells, writes, spec.schema))
    return await go_on()
