"""Code that only a GPU runs rots unseen. So every name that it imports is looked up here."""

import ast
import contextlib
import functools
import re
import sysconfig
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = sorted(
    f for top in ("inference_patches", "tests", "scripts") for f in ROOT.glob(f"{top}/**/*.py")
)
HOMES = {
    "inference_patches": [ROOT],
    "tests": [ROOT],
    "vllm": [Path(sysconfig.get_path("purelib"))],
}


def file_of(home, module):
    path = home.joinpath(*module.split("."))
    return next(
        (f for f in (path / "__init__.py", path.with_suffix(".py"), path) if f.exists()), None
    )


@functools.cache
def words_of(file):
    """What it defines or imports. A module that makes names up has them all."""
    words = set()
    for node in ast.walk(ast.parse(file.read_text())) if file.is_file() else ():
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            words.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            words.add(node.id)
        elif isinstance(node, ast.alias):
            words.add(node.asname or node.name.partition(".")[0])
    return words


def exists(module, name):
    for home in HOMES[module.partition(".")[0]]:
        if file_of(home, f"{module}.{name}"):
            return True
        if (file := file_of(home, module)) and words_of(file) & {name, "*", "__getattr__"}:
            return True
    return False


def trees(text):
    """The file's, and those of the scripts that it holds as strings."""
    yield (tree := ast.parse(text))
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.search(
            r"^ *from \S+ import", str(node.value), re.M
        ):
            with contextlib.suppress(SyntaxError):  # a piece of an f-string
                yield ast.parse(textwrap.dedent(node.value))


def missing_names(text):
    for tree in trees(text):
        modules = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in HOMES:
                for alias in node.names:
                    name = f"{node.module}.{alias.name}"
                    if not exists(node.module, alias.name):
                        yield name
                    elif not name.startswith("vllm") and file_of(ROOT, name):
                        modules[alias.asname or alias.name] = name
        shadowed = {n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)}
        shadowed |= {
            n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        }
        for node in ast.walk(tree):
            owner = getattr(node.value, "id", None) if isinstance(node, ast.Attribute) else None
            is_looked_up = owner in modules.keys() - shadowed and not node.attr.startswith("__")
            if is_looked_up and not exists(modules[owner], node.attr):
                yield f"{modules[owner]}.{node.attr}"


def test_every_imported_name_exists():
    assert not [
        (file, name)
        for file in SOURCES
        if file != Path(__file__)
        for name in missing_names(file.read_text())
    ]


def test_a_deleted_name_is_found_inside_a_function():
    text = "def test():\n  from inference_patches.ops import moe, gone\n  moe.route, moe.also_gone"
    expected = ["inference_patches.ops.gone", "inference_patches.ops.moe.also_gone"]
    assert list(missing_names(text)) == expected


def test_every_link_in_the_docs_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M
            )
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in ["", *anchors], (page, file, anchor)


def test_the_docs_name_only_files_that_exist():
    files = [
        str(file)
        for top in ("inference_patches", "tests", "scripts", "csrc")
        for file in ROOT.glob(f"{top}/**/*")
    ]
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for name in re.findall(r"`([a-z0-9_/]+\.(?:py|cuh|cpp))`", page.read_text()):
            assert (ROOT / name).exists() or any(file.endswith(f"/{name}") for file in files), (
                page,
                name,
            )
