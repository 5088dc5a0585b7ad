"""The import contracts compare folders. This looks at single modules, imports behind TYPE_CHECKING included."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_by_any_route():
    graph = grimp.build_graph("pinfold", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A cycle raises, and is named.
    assert order.index("pinfold.daemon.engine.engine") < order.index("pinfold.daemon.app")
