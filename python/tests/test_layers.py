"""The package's folders import only from those below them, and integrations only what the core offers."""

import ast
import importlib.util
from pathlib import Path

import weightpack
from weightpack import _core

PACKAGE = Path(weightpack.__file__).parent
LAYERS = ["_native", "_frameworks", "_core", "_resident", "_integrations"]


def imports(layer):
    """Each file, and the parts of a name that it imports from the package."""
    for file in sorted((PACKAGE / layer).rglob("*.py")):
        package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{module}.{alias.name}" for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            yield from ((file.name, name.split(".")[1:]) for name in names if name.startswith("weightpack."))


def test_no_layer_imports_from_one_above_it():
    for height, layer in enumerate(LAYERS[1:-1], start=1):
        found = list(imports(layer))
        assert found
        assert [(file, parts) for file, parts in found if parts[0] not in LAYERS[: height + 1]] == []


def test_an_integration_uses_only_the_public_names_of_the_core():
    from_core = [
        (file, parts) for file, parts in imports("_integrations") if parts[0] in ("_core", "_native")
    ]
    assert from_core
    offered = [["_core", name] for name in _core.__all__]
    assert [(file, parts) for file, parts in from_core if parts not in offered] == []
