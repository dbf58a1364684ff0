"""summarize.py FOLDER: prints what the notes there asked of torch. Run it on that torch."""

import ast
import pkgutil
import sys
from collections import defaultdict
from pathlib import Path

import torch


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError):
        return False
    return True


def imported_names(tree):
    """By what the file calls them."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {
                a.asname or "torch": a.name if a.asname else "torch"
                for a in node.names
                if a.name.partition(".")[0] == "torch"
            }
        elif (
            isinstance(node, ast.ImportFrom)
            and not node.level
            and node.module.partition(".")[0] == "torch"
        ):
            names |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    return names


def dotted(node, names):
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value, names)
        return owner and f"{owner}.{node.attr}"
    return names.get(node.id) if isinstance(node, ast.Name) else None


def uses(file, lines, methods):
    """Each name with the keywords of its call."""
    tree = ast.parse(Path(file).read_bytes())
    names = imported_names(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            name = dotted(node.func, names) if node.lineno in lines else None
            name = name or methods.get((node.end_lineno, node.end_col_offset))
            yield name, [keyword.arg for keyword in node.keywords if keyword.arg]
        elif getattr(node, "lineno", None) in lines:
            if isinstance(node, ast.ImportFrom):
                yield from ((name, []) for name in imported_names(node).values())
            yield dotted(node, names), []


def main(folder):
    lines, methods, found = defaultdict(set), defaultdict(dict), defaultdict(set)
    for note in {note for file in folder.iterdir() for note in file.read_text().splitlines()}:
        kind, first, *rest = note.split("\t")
        if kind == "operator":
            found[f"{rest[0]} {first}"].update(rest[1:])
        elif kind == "line":
            lines[first].add(int(rest[0]))
        # A `with` block's exit has the position of its last call.
        elif "None" not in rest and not rest[2].endswith(".__exit__"):
            methods[first][int(rest[0]), int(rest[1])] = rest[2]
    for file in filter(lambda file: Path(file).is_file(), lines):
        for name, keywords in uses(file, lines[file], methods[file]):
            if name and not name.startswith("torch.ops."):
                found[f"name {name}"].update(keywords)
    print(f"# What GPU servers of vLLM 0.35.0 asked of torch {torch.__version__}.")
    for entry, arguments in sorted(found.items()):
        if not entry.startswith("name ") or exists(entry.split()[1]):
            print(entry, *sorted(arguments))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
