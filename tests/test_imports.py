"""The package's layers, checked from its source."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "zeroband_ext"
# Each may import those before it, and none after it.
LAYERS = [
    *("_options", "_config", "_core", "_session", "_torch", "_model", "_stacks", "_training"),
    *("_export", "_api", "dropin", "_autoload", "__init__", "cli", "__main__"),
]
WITHOUT_TORCH = ["_options", "_config", "_session"]
# These adapt to the private names of libraries other than torch.
ADAPTERS = ("_stacks/", "dropin/data/streams", "dropin/data/titan", "dropin/megatron_state")
NOT_TORCHS = {"_getframe", "_replace", "_strip_protocol"}  # Of sys, namedtuple and fsspec.


def sources(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    return [(str(file.relative_to(PACKAGE)), ast.parse(file.read_text())) for file in files]


def imports_in(node):
    """Dotted names, also from inside functions. Imports for type checkers never run."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_all_of_the_top_level_has_a_layer():
    paths = [*PACKAGE.glob("*.py"), *PACKAGE.glob("*.pyi")]
    paths += [file.parent for file in PACKAGE.glob("*/__init__.py")]
    assert {path.stem for path in paths} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for file, tree in sources(layer):
        for name in imports_in(tree):
            package, first, *_ = [*name.split("."), "__init__"]
            if package == "zeroband_ext":
                assert (first if first in LAYERS else "__init__") in allowed, f"{file}: {name}"
            assert package != "torch" or layer not in WITHOUT_TORCH, f"{file}: {name}"


@pytest.mark.parametrize("layer", [each for each in LAYERS if each != "_torch"])
def test_private_names_of_torch_are_used_in_one_folder(layer):
    for file, tree in sources(layer):
        used = [name for name in imports_in(tree) if name.startswith("torch.")]
        used = [name for name in used if any(map(is_private, name.split(".")))]
        used += [
            ast.unparse(node)
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute)
            and is_private(node.attr)
            and node.attr not in NOT_TORCHS
            and ast.unparse(node.value) not in ("self", "super()")
            and not file.startswith(ADAPTERS)
        ]
        assert not used, file
