"""No module leads back to itself, even by an import inside a function or under TYPE_CHECKING."""

import graphlib

import grimp

# Each of these imports closes a cycle that is still to be removed. Nothing may be added here.
KNOWN = {
    ("_api.call", "_api.run"),
    ("_api.results", "_api.stages"),
    ("_api.stages", "_api.run"),
    ("_api.completion", "_api.run"),
    ("_run.supervisor", "_workspace.follow_up.keeper"),
    ("_run.supervisor", "_workspace.stages.held_calls"),
}


def test_there_is_no_cycle_of_imports():
    graph = grimp.build_graph("slurmfun", cache_dir=None)
    for importer, imported in KNOWN:
        graph.remove_import(importer=f"slurmfun.{importer}", imported=f"slurmfun.{imported}")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # Its error lists the modules of a cycle.
