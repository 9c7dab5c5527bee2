"""The modules can be read in some order, each needing only those before it."""

import grimp


def test_no_module_is_in_an_import_cycle():
    # grimp also counts the imports inside functions and under TYPE_CHECKING.
    graph = grimp.build_graph("ratoon", cache_dir=None)
    cycles = [
        " -> ".join([module, *chain])
        for module in sorted(graph.modules)
        for imported in sorted(graph.find_modules_directly_imported_by(module))
        if (chain := graph.find_shortest_chain(imported, module))
    ]
    assert not cycles, "\n".join(cycles)


def test_the_errors_import_nothing_of_the_package():
    assert not grimp.build_graph("ratoon", cache_dir=None).find_modules_directly_imported_by("ratoon.errors")
