"""The import contracts compare folders. This looks at single modules, imports behind TYPE_CHECKING included."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_by_any_route():
    graph = grimp.build_graph("pinfold", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A cycle raises, and is named.
    assert order.index("pinfold.daemon.engine.engine") < order.index("pinfold.daemon.app")


def test_a_worker_does_not_import_httpx():
    """It loads rich too, and they would be a third of the worker's start."""
    graph = grimp.build_graph("pinfold", include_external_packages=True, cache_dir=None)
    for library in ("httpx", "httpcore"):
        assert graph.find_shortest_chain("pinfold.isolation.worker.__main__", library) is None
