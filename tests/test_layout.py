"""What docs/architecture.md says of the folders."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
TREES = {
    path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "dynamiccl").glob("*/**/*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_a_folder_imports_only_from_those_above_it_and_only_the_last_two_import_torch():
    folders = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    for path, tree in TREES.items():
        below = folders[folders.index(path.parts[1]) + 1 :]
        for name in imports(tree):
            assert name[:2] not in [["dynamiccl", folder] for folder in below], (path, name)
            assert name[0] != "torch" or path.parts[1] in ("runtime", "cli"), path


def test_no_class_name_has_two_meanings():
    names = Counter(
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
