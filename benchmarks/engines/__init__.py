"""One module for each engine, with the workloads written in that engine's own style.

A module has `STORES`, the kinds of store that it can use, and an `async def <workload>(trial)` for each workload
that it can express. That times its run with `trial.clock()`, and returns what `trial.WORKLOADS` expects.
The workloads of `shapes` are in a second module, whose name ends in `_apps`.
"""
