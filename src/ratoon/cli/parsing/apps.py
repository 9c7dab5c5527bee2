"""From an APP argument, `file.py[:name]` or `module[:name]`, to the node that it names."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import ratoon
from ratoon.agents.agent import Agent, ModelNode
from ratoon.client.deps import entered_deps
from ratoon.errors import UsageError, near_misses
from ratoon.nodes.base import BaseNode
from ratoon.nodes.function import as_node
from ratoon.nodes.walker import plan_of
from ratoon.nodes.workflow import Workflow, nodes_within
from ratoon.workers.schedule import Schedule

_NOT_THE_USERS = (str(Path(ratoon.__file__).parent), str(Path(importlib.__file__).parent), "<frozen importlib")


def load_app(app: str) -> BaseNode[Any]:
    return LoadedApp(app).root()


class LoadedApp:
    """The module of an APP argument, and what there is to run in it."""

    def __init__(self, app: str) -> None:
        source, self._name, is_module = _parts(app)
        if not is_module and not os.path.isfile(source):
            raise UsageError(f"There is no file {source!r}. APP is file.py, file.py:name or module:name.")
        try:
            self._module = _import(source) if is_module else _run_file(Path(source).resolve())
        except (Exception, SystemExit) as error:
            raise UsageError(_why_not(source, error)) from None
        self._source = source
        self.nodes = {name: each for name, each in vars(self._module).items() if isinstance(each, BaseNode)}
        """Those at the module's top level, by their variables' names."""

    def root(self) -> BaseNode[Any]:
        """The node that APP names, or else `root_agent`, or else the only one that is part of no other."""
        if self._name or hasattr(self._module, "root_agent"):
            return self._named(self._name or "root_agent")
        if len(tops := self._all_tops()) == 1:
            return tops[0]
        source = self._source
        choices = ", ".join(f"{source}:{name}" for name, each in self.nodes.items() if each in tops or not tops)
        found = f"several {'workflows' if isinstance(tops[0], Workflow) else 'agents'}" if tops else "no workflow"
        raise UsageError(f"{source} has {found} and no `root_agent`. Name what to run: {choices or f'{source}:NAME'}")

    def tops(self) -> list[BaseNode[Any]]:
        """The node that APP names or, if it names none, all those that are part of no other."""
        return [self.root()] if self._name else self._all_tops() or [self.root()]

    def work(self) -> tuple[list[BaseNode[Any]], list[Schedule]]:
        """`tops`, and the schedules at the module's top level. If APP names a node, only its own."""
        schedules = list(dict.fromkeys(each for each in vars(self._module).values() if isinstance(each, Schedule)))
        if not self._name:
            return self._all_tops() if schedules else self.tops(), schedules
        named = self.root()
        own = [each for each in schedules if each.workflow.name == named.name]
        return [own[0].workflow if own else named], own

    def for_users(self) -> list[str]:
        """The workflow that signed-in users may start. Of several, any may be one that only a node is meant to call."""
        workflows, schedules = self.work()
        if self._name or hasattr(self._module, "root_agent"):
            return [self.root().name]
        scheduled = {each.workflow.name for each in schedules}
        if len(names := [each.name for each in workflows if each.name not in scheduled]) > 1:
            raise UsageError(
                f"{self._source} signs users in, and has several workflows: {', '.join(map(repr, names))}. "
                "Name each that users may start with --client-workflow, or set `root_agent` to the one."
            )
        return names

    def deps(self) -> Any:
        """The app's `deps`, for `entered_deps`. If it is a function that takes no arguments, what that returns."""
        if (given := self.setting("deps")) is None:
            return None

        @asynccontextmanager
        async def opened() -> AsyncIterator[Any]:
            async with AsyncExitStack() as stack:
                try:
                    made = given() if inspect.isfunction(given) and _takes_nothing(given) else given
                    if inspect.isgenerator(made) or inspect.isasyncgen(made):
                        raise TypeError("`deps` yields, so it needs `async def` and @contextlib.asynccontextmanager.")
                    value = await stack.enter_async_context(
                        entered_deps(await made if inspect.iscoroutine(made) else made)
                    )
                except Exception as error:
                    raise UsageError(f"The `deps` of {self._source} could not be opened.\n{_trace(error)}") from None
                yield value

        return opened

    def setting(self, name: str) -> Any:
        """What the app has under that name at its top level. A step or a module of that name does not count."""
        found = getattr(self._module, name, None)
        steps = (inner for outer in self.nodes.values() for inner in (outer, *nodes_within(outer)))
        is_step = inspect.isfunction(found) and any(getattr(each, "func", None) is found for each in steps)
        return None if is_step or name == self._name or isinstance(found, BaseNode | ModuleType) else found

    def listed(self, name: str, *, is_needed: bool) -> Any:
        """A `setting`. Where the module is given only for its sake, the argument may name another variable."""
        if is_needed and not hasattr(self._module, name := self._name or name):
            raise UsageError(f"{self._source} has no {name!r}. {near_misses(name, vars(self._module))}")
        return getattr(self._module, name) if is_needed else self.setting(name)

    def _named(self, name: str) -> BaseNode[Any]:
        if not hasattr(self._module, name):
            raise UsageError(f"{self._source} has no {name!r}. {near_misses(name, self.nodes)}")
        try:
            return as_node(getattr(self._module, name))
        except UsageError as error:
            raise UsageError(f"{self._source}:{name} cannot be run. {error}") from None

    def _all_tops(self) -> list[BaseNode[Any]]:
        root = [self._named("root_agent")] if hasattr(self._module, "root_agent") else []
        return list(dict.fromkeys([*root, *_outermost(self.nodes.values())]))


def could_be_app(word: str) -> bool:
    """Nothing is imported to find out."""
    source, _, is_module = _parts(word)
    if not is_module:
        return source.endswith(".py") or os.path.isfile(source)
    return PathFinder.find_spec(source.partition(".")[0], [os.getcwd(), *sys.path]) is not None or "." in source


def _parts(app: str) -> tuple[str, str, bool]:
    source, colon, name = app.rpartition(":")
    if not colon or not name.isidentifier():
        source, name = app, ""
    return source, name, not source.endswith(".py") and all(part.isidentifier() for part in source.split("."))


def _import(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    """The module is named after the file, as stored classes are. `json.py` must not displace json, though."""
    taken = _is_taken(path)
    name = f"ratoon_app.{path.stem}" if taken else path.stem
    sys.path.insert(len(sys.path) if taken else 0, str(path.parent))
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _is_taken(path: Path) -> bool:
    if path.stem in sys.modules:
        return True
    other = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    return other is not None and other.origin is not None and Path(other.origin).resolve() != path


def _why_not(source: str, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
        return f"There is no module {source!r} here or installed. APP is file.py, file.py:name or module:name."
    hint = ""
    if isinstance(error, SystemExit):
        hint = '\nPut what it does as a script under `if __name__ == "__main__":`.'
    elif isinstance(error, ImportError) and "relative import" in str(error):
        hint = "\nName a file of a package as a module: package.module:name."
    return f"{source} could not be loaded.\n{_trace(error)}{hint}"


def _trace(error: BaseException) -> str:
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(_NOT_THE_USERS)]
    return "".join(shown.format()).rstrip()


def _takes_nothing(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters
    )


def _outermost(nodes: Collection[BaseNode[Any]]) -> list[BaseNode[Any]]:
    """The workflows that are part of no other or, if there are none, the agents that no other agent calls."""
    workflows = [each for each in nodes if isinstance(each, Workflow)]
    # A SubgraphNode is another object than the workflow that it wraps, but has the same graph.
    inner = {plan.graph for workflow in workflows for each in nodes_within(workflow) if (plan := plan_of(each))}
    tools = {name for each in nodes if isinstance(each, Agent) for name in each.tools}
    tools |= {member.name for each in nodes if isinstance(each, Agent) for member in each.sub_agents}
    tops: list[BaseNode[Any]] = [each for each in workflows if not ((plan := plan_of(each)) and plan.graph in inner)]
    agents = [each for each in nodes if isinstance(each, ModelNode)]
    return [each for each in tops if each.name not in tools] or [each for each in agents if each.name not in tools]
