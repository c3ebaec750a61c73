"""The layering that docs/architecture.md describes."""

import ast
import re

from tests.support.training import ROOT

PACKAGE = ROOT / "moe_plugin"
LEVELS = ["errors", "notices", "files", "installed", "backends", "functional", "layer", "megatron"]
LEVELS += ["transformers", "switch", "startup", "training", "bench", "check", "cli"]


def nodes():
    for path in PACKAGE.rglob("*.py"):
        if (part := path.relative_to(PACKAGE).parts[0].removesuffix(".py"))[0] != "_":
            yield from ((path, part, node) for node in ast.walk(ast.parse(path.read_text())))


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_imports_point_down_and_only_backends_names_te():
    for path, part, node in nodes():
        for name in imported(node):
            if target := re.match(r"moe_plugin\.([a-z]+)", name):
                assert LEVELS.index(target[1]) <= LEVELS.index(part), f"{path} imports {name}"
            assert part == "backends" or not name.startswith("moe_plugin.backends.te."), path
        assert part == "backends" or getattr(node, "value", None) != "te", path
