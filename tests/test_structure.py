"""The layering that docs/architecture.md describes, and the docs' links."""

import ast
import re

from tests.support.training import ROOT

PACKAGE = ROOT / "moe_plugin"
LEVELS = ["errors", "files", "installed", "backends", "functional", "layer", "megatron"]
LEVELS += ["transformers", "switch", "startup", "training", "bench", "cli"]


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


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page}: {file}"
            assert not anchor or anchor in anchors(target), f"{page}: {file}#{anchor}"
