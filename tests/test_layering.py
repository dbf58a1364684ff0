"""Imports run one way, and only hosts/ and the benchmarks' baselines know a host."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "inference_patches"
LAYERS = [
    {"errors", "secret_options", "__init__"},
    {"envs"},
    {"vllm_version"},
    {"old_torch"},
    {"runtime", "client", "page"},
    {"formats"},
    {"ops", "checkpoints"},
    {"synthetic", "plan"},
    {"hosts", "dsv4"},
    {"serving"},
    {"suites", "reporting"},
    {"cli"},
    {"__main__"},
]
PLUGIN = PACKAGE / "hosts" / "vllm"
PLUGIN_LAYERS = [
    {"patching", "log"},
    {"engine"},
    {"platform"},
    {"planning", "api", "parser", "report", "range_recorder"},
    {"layers", "cache"},
    {"loading", "models"},
    {"speculation"},
    {"routing"},
    {"hooks"},
    {"__init__"},
]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def height(part, layers=LAYERS):
    return next(index for index, layer in enumerate(layers) if part in layer)


@pytest.mark.parametrize("part", sorted(set().union(*LAYERS)))
def test_imports_point_down(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert files
    for file in files:
        for top, *rest in imports(file):
            assert top not in ("vllm", "sglang") or part == "hosts" or "baselines" in file.parts, (
                file
            )
            if top == "inference_patches":
                assert rest[0] == part or height(rest[0]) < height(part), (file, rest)


def imported_files(file):
    """Also from inside a function, where a circle could hide."""
    for name in imports(file):
        paths = (ROOT.joinpath(*name[:length]) for length in range(len(name), 0, -1))
        files = (each for path in paths for each in (path.with_suffix(".py"), path / "__init__.py"))
        if name[0] == PACKAGE.name and (found := next(filter(Path.exists, files))) != file:
            yield found


def test_no_files_import_each_other_in_a_circle():
    graph = {file: set(imported_files(file)) for file in PACKAGE.glob("**/*.py")}
    assert PLUGIN / "hooks.py" in graph[PLUGIN / "__init__.py"]
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_down_within_the_vllm_plugin():
    def part(file):
        return file.relative_to(PLUGIN).parts[0].removesuffix(".py")

    for file in PLUGIN.glob("**/*.py"):
        own = height(part(file), PLUGIN_LAYERS)
        for other in imported_files(file):
            if other.is_relative_to(PLUGIN) and part(other) != part(file):
                assert height(part(other), PLUGIN_LAYERS) < own, (file, other)


def test_vllms_attributes_change_only_through_the_patch_helper():
    for file in PACKAGE.glob("hosts/vllm/**/*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        imported = [
            n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("vllm")
        ]
        vllms = {alias.asname or alias.name for node in imported for alias in node.names}
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                assert getattr(node.value, "id", None) not in vllms, (file, node.lineno)


def test_a_module_that_patches_vllm_says_what_would_let_that_go():
    for file in PLUGIN.glob("**/*.py"):
        if re.search(r"patching\.(wrap|replace)", text := file.read_text()):
            assert re.search(r"\b([Uu]ntil|go(es)? once)\b", text), file


def test_every_part_has_a_layer():
    parts = {path.stem for path in PACKAGE.iterdir()} - {"__pycache__"}
    assert parts == set().union(*LAYERS)


def test_the_oracles_import_nothing_of_ours():
    tops = {name[0] for file in ROOT.glob("tests/oracles/*.py") for name in imports(file)}
    assert "torch" in tops and not tops & {"inference_patches", "vllm"}
