"""Rules of the source that no linter checks."""

import ast
from collections import Counter

from support import ROOT

SOURCE = ROOT / "farfield"
MODULES = {file.relative_to(SOURCE): ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")}


def nodes(kind):
    return [
        (file, node) for file, tree in MODULES.items() for node in ast.walk(tree) if isinstance(node, kind)
    ]


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in nodes(ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_package_reads_the_private_attributes_of_another():
    owners = {(file.parts[0], node.name) for file, node in nodes(ast.FunctionDef)}
    owners |= {
        (file.parts[0], node.attr) for file, node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)
    }
    private = {name for _, name in owners if name.startswith("_") and not name.endswith("__")}
    foreign = [
        f"{file}:{node.lineno}"
        for file, node in nodes(ast.Attribute)
        if node.attr in private and (file.parts[0], node.attr) not in owners
    ]
    assert foreign == []
