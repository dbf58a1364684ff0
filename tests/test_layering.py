"""Imports run one way, and only hosts/ and the benchmarks' baselines know a host."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "inference_patches"
LAYERS = [
    {"errors", "secret_options", "__init__"},
    {"envs"},
    {"releases"},
    {"runtime"},
    {"formats"},
    {"ops", "checkpoints"},
    {"synthetic", "plan"},
    {"hosts", "dsv4"},
    {"serving"},
    {"suites", "reporting"},
    {"cli"},
    {"__main__"},
]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def height(part):
    return next(index for index, layer in enumerate(LAYERS) if part in layer)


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


def test_only_its_adapter_reaches_into_a_releases_folder():
    releases = PACKAGE / "hosts/vllm/releases"
    for file in set(PACKAGE.glob("**/*.py")) - {releases / "__init__.py"}:
        for name in imports(file):
            if name[:4] == ["inference_patches", "hosts", "vllm", "releases"] and name[4:]:
                assert not name[4].startswith("v0_") or name[4] in file.parts, (file, name)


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


def test_every_part_has_a_layer():
    parts = {path.stem for path in PACKAGE.iterdir()} - {"__pycache__"}
    assert parts == set().union(*LAYERS)


def test_the_oracles_import_nothing_of_ours():
    tops = {name[0] for file in ROOT.glob("tests/oracles/*.py") for name in imports(file)}
    assert "torch" in tops and not tops & {"inference_patches", "vllm"}
