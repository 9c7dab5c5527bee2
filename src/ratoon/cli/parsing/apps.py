"""From an APP argument, `file.py[:name]` or `module[:name]`, to the node that it names."""

import importlib
import importlib.util
import os
import sys
import traceback
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import ratoon
from ratoon.agents.agent import Agent, ModelNode
from ratoon.errors import UsageError, near_misses
from ratoon.nodes.base import BaseNode
from ratoon.nodes.function import as_node
from ratoon.nodes.walker import plan_of
from ratoon.nodes.workflow import Workflow, nodes_within
from ratoon.workers.schedule import Schedule

_NOT_THE_USERS = (str(Path(ratoon.__file__).parent), str(Path(importlib.__file__).parent), "<frozen importlib")


def load_app(app: str) -> BaseNode[Any]:
    module, source, name = _load(app)
    return _named(module, source, name) if name else _only_top(module, source)


def load_tops(app: str) -> list[BaseNode[Any]]:
    """The node that APP names or, if it names none, all those that are part of no other."""
    return _named_or_tops(*_load(app))


def load_tops_and_names(app: str) -> tuple[list[BaseNode[Any]], set[str]]:
    """`load_tops`, and the names of all the nodes at the module's top level."""
    module, source, name = _load(app)
    names = {each.name for each in vars(module).values() if isinstance(each, BaseNode)}
    return _named_or_tops(module, source, name), names


def _named_or_tops(module: ModuleType, source: str, name: str) -> list[BaseNode[Any]]:
    if name:
        return [_named(module, source, name)]
    return _all_tops(module, source) or [_only_top(module, source)]


def load_work(app: str) -> tuple[list[BaseNode[Any]], list[Schedule]]:
    """`load_tops`, and the schedules at the module's top level. If APP names a node, only its own."""
    module, source, name = _load(app)
    schedules = list(dict.fromkeys(each for each in vars(module).values() if isinstance(each, Schedule)))
    if name:
        named = _named(module, source, name)
        own = [each for each in schedules if each.workflow.name == named.name]
        return [own[0].workflow if own else named], own
    return _all_tops(module, source) or ([] if schedules else [_only_top(module, source)]), schedules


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


def _load(app: str) -> tuple[ModuleType, str, str]:
    """The module, and what stands before and after the colon."""
    source, name, is_module = _parts(app)
    if not is_module and not os.path.isfile(source):
        raise UsageError(f"There is no file {source!r}. APP is file.py, file.py:name or module:name.")
    try:
        return _import(source) if is_module else _run_file(Path(source).resolve()), source, name
    except (Exception, SystemExit) as error:
        raise UsageError(_why_not(source, error)) from None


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
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(_NOT_THE_USERS)]
    hint = ""
    if isinstance(error, SystemExit):
        hint = '\nPut what it does as a script under `if __name__ == "__main__":`.'
    elif isinstance(error, ImportError) and "relative import" in str(error):
        hint = "\nName a file of a package as a module: package.module:name."
    return f"{source} could not be loaded.\n{''.join(shown.format()).rstrip()}{hint}"


def _named(module: ModuleType, source: str, name: str) -> BaseNode[Any]:
    if not hasattr(module, name):
        raise UsageError(f"{source} has no {name!r}. {near_misses(name, _nodes_of(module))}")
    try:
        return as_node(getattr(module, name))
    except UsageError as error:
        raise UsageError(f"{source}:{name} cannot be run. {error}") from None


def _all_tops(module: ModuleType, source: str) -> list[BaseNode[Any]]:
    root = [_named(module, source, "root_agent")] if hasattr(module, "root_agent") else []
    return list(dict.fromkeys([*root, *_tops(module)]))


def _tops(module: ModuleType) -> list[BaseNode[Any]]:
    nodes = _nodes_of(module)
    workflows = dict.fromkeys(each for each in nodes.values() if isinstance(each, Workflow))
    # A SubgraphNode is another object than the workflow that it wraps, but has the same graph.
    inner = {plan.graph for workflow in workflows for each in nodes_within(workflow) if (plan := plan_of(each))}
    tools = {name for each in nodes.values() if isinstance(each, Agent) for name in each.tools}
    tops: list[BaseNode[Any]] = [each for each in workflows if not ((plan := plan_of(each)) and plan.graph in inner)]
    agents = [each for each in dict.fromkeys(nodes.values()) if isinstance(each, ModelNode)]
    return [each for each in tops if each.name not in tools] or [each for each in agents if each.name not in tools]


def _only_top(module: ModuleType, source: str) -> BaseNode[Any]:
    if hasattr(module, "root_agent"):
        return _named(module, source, "root_agent")
    nodes, tops = _nodes_of(module), _tops(module)
    if len(tops) == 1:
        return tops[0]
    choices = ", ".join(f"{source}:{name}" for name, each in nodes.items() if each in tops or not tops)
    found = f"several {'workflows' if isinstance(tops[0], Workflow) else 'agents'}" if tops else "no workflow"
    raise UsageError(f"{source} has {found} and no `root_agent`. Name what to run: {choices or f'{source}:NAME'}")


def _nodes_of(module: ModuleType) -> dict[str, BaseNode[Any]]:
    return {name: value for name, value in vars(module).items() if isinstance(value, BaseNode)}
