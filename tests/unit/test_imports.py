"""No module leads back to itself, even by an import inside a function or under TYPE_CHECKING."""

import graphlib

import grimp


def test_there_is_no_cycle_of_imports():
    graph = grimp.build_graph("slurmfun", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # Its error lists the modules of a cycle.
