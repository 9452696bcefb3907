"""The rules of docs/architecture.md that can be read off the source."""

import ast

from tests.support.jobs import PARTIES, ROOT

SOURCES = {path.relative_to(ROOT / "splitfl"): ast.parse(path.read_text()) for path in ROOT.glob("splitfl/**/*.py")}


def test_what_sends_and_receives_never_asks_for_a_partys_role():
    constants = set(map(str.upper, PARTIES))
    uses = [
        (str(path), node.lineno)
        for path, tree in SOURCES.items()
        if path.parts[0] in ("runtime", "transport", "tasks", "inference", "privacy") and "audit" not in path.parts
        for node in ast.walk(tree)
        if getattr(node, "id", None) in constants or (isinstance(node, ast.Constant) and node.value in PARTIES)
    ]
    assert uses == []
