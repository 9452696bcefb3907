"""The rules of docs/architecture.md that can be read off the source."""

import ast
import re

from tests.support.jobs import PARTIES, ROOT

SOURCES = {path.relative_to(ROOT / "splitfl"): ast.parse(path.read_text()) for path in ROOT.glob("splitfl/**/*.py")}

SHAPES = re.compile(
    r"by_columns|row_owner|labels_owner|min_owners|ends_are_common|partners|replica|align|baseline|attendance|sums"
    r"|averaged|averages_at|federation|horizontal|vertical|^(average|compare|share|owner_update|relayed_chunk)$",
    re.IGNORECASE,
)
LOOPS = [
    *(f"runtime/party/{name}.py" for name in ("loop", "worker", "extension")),
    *(f"runtime/scheduler/{name}.py" for name in ("loop", "manager", "quorum", "extension")),
]


def words_in(tree):
    """Each name in the code, and each string that could be one."""
    for node in ast.walk(tree):
        for field in ("id", "attr", "name", "arg", "module", "value"):
            word = getattr(node, field, None)
            if isinstance(word, str) and re.fullmatch(r"[\w.]+", word):
                yield word


def test_the_loops_and_the_transport_never_name_a_shape_of_federation():
    trees = {str(path): tree for path, tree in SOURCES.items()}
    transport = [path for path in trees if path.startswith("transport/")]
    assert [(path, word) for path in LOOPS + transport for word in words_in(trees[path]) if SHAPES.search(word)] == []
    assert any(map(SHAPES.search, words_in(trees["federation/extensions.py"])))


def test_what_sends_and_receives_never_asks_for_a_partys_role():
    constants = set(map(str.upper, PARTIES))
    uses = [
        (str(path), node.lineno)
        for path, tree in SOURCES.items()
        if path.parts[0] in ("runtime", "federation", "transport", "tasks", "inference", "privacy")
        and "audit" not in path.parts
        for node in ast.walk(tree)
        if getattr(node, "id", None) in constants or (isinstance(node, ast.Constant) and node.value in PARTIES)
    ]
    assert uses == []
