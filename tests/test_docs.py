"""The docs' links, commands and snippets work as typed, and their figures agree."""

import argparse
import importlib
import io
import os
import re
import runpy
import shlex
from logging import StreamHandler, getLogger

import pytest
import torch

from moe_plugin.check.parts import GROUPS
from moe_plugin.cli import _COMMANDS
from moe_plugin.training.config import load_config
from moe_plugin.transformers import coverage
from scripts.gpu_check import GROUPS as SCRIPT_GROUPS
from tests.cli.test_compare import compare
from tests.support.ranks import on_ranks
from tests.support.training import ROOT
from tests.training.weights.support import publish

README = (ROOT / "README.md").read_text()
PAGES = {
    path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
# The changelog names what is gone.
MANUAL = "\n".join(text for path, text in PAGES.items() if path.name != "CHANGELOG.md")
SOURCES = "\n".join(
    path.read_text()
    for folder in ("moe_plugin", "scripts", "examples", "configs")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".sh", ".sbatch", ".yaml")
)
# A folder of this name takes the place of the model on the Hub.
MODEL = "Qwen/Qwen3-30B-A3B"
TOKENS = [[3, 1, 4, 1, 5, 9, 2, 6]]


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def shell_lines(text):
    prompts = re.findall(r"(?m)^\$ (.*)", text)
    return "\n".join([*blocks(text, "(?:ba)?sh"), *prompts]).replace("\\\n", "").splitlines()


def calls(lines):
    """The subcommand and the arguments of each line that runs `moe-plugin`."""
    for line in lines:
        line = line.replace("scripts/train.sh", "moe-plugin train")
        if found := re.search(r"(?:moe-plugin|-m moe_plugin) ([a-z]+)(.*)", line.partition("#")[0]):
            yield found[1], shlex.split(found[2].replace("$backend", "auto").rstrip("'"))


def parser_of(command):
    assert command in _COMMANDS
    parser = argparse.ArgumentParser(f"moe-plugin {command}", allow_abbrev=False)
    importlib.import_module(f"moe_plugin.cli.{command}").add_arguments(parser)
    return parser


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", PAGES[page.resolve()])
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, page.parent / file if file else page, anchor)
        for page, text in PAGES.items()
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text)
    ]
    cited = re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", SOURCES)
    links += [("the source", ROOT / file, anchor) for file, anchor in cited]
    broken = [
        f"{page}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_command_parses_and_its_config_loads(monkeypatch):
    monkeypatch.chdir(ROOT)
    typed = [*calls(shell_lines(MANUAL))]
    assert {command for command, _ in typed} == {*_COMMANDS}
    for command, arguments in typed:
        if any(argument.startswith("[") for argument in arguments):
            continue  # a synopsis
        options = parser_of(command).parse_args(arguments)
        if command in ("train", "launch") and options.config != "CONFIG":
            load_config(options.config, options.overrides)


def test_the_docs_name_every_flag_and_no_other():
    inline = re.findall("`(.*?)`", re.sub(r"(?ms)^```.*?^```", "", MANUAL), re.DOTALL)
    flags = {command: flags_in(parser_of(command).format_usage()) for command in _COMMANDS}
    for command, arguments in calls([*shell_lines(MANUAL), *inline]):
        assert command == "run" or flags_in(" ".join(arguments)) <= flags[command], arguments
    assert set().union(*flags.values()) - flags_in(MANUAL) == set()


def test_every_path_and_variable_exists():
    paths = re.findall(r"(?<![\w/.-])(?:scripts|configs|examples|tests|\.ci)/[\w/.-]*\w", MANUAL)
    assert {path for path in paths if not (ROOT / path).exists()} == {
        "examples/run_grpo.py"  # NeMo-RL's own
    }
    variable = r"MOE_PLUGIN_(?!TEST_)\w+"
    assert {*re.findall(variable, MANUAL)} <= {*re.findall(variable, SOURCES)}


def test_the_gpu_check_has_the_parts_that_the_commands_name():
    for program, groups in (("moe-plugin check", GROUPS), ("scripts/gpu_check.sh", SCRIPT_GROUPS)):
        known = {"all", *groups, *(part.name for group in groups.values() for part in group)}
        lines = [line for line in shell_lines(MANUAL) if program in line]
        assert lines
        for _, arguments in calls(line.replace(program, "moe-plugin check") for line in lines):
            assert {*parser_of("check").parse_args(arguments).parts} <= known


def test_nobody_is_told_to_install_us_from_pypi():
    assert not re.findall(r"pip install\W+moe[_-]plugin(?!\S* @)", MANUAL + SOURCES)


def test_the_headline_and_its_chart_follow_the_table():
    script = runpy.run_path(str(ROOT / "scripts" / "draw_headline.py"))
    rows = [*script["read_table"]().values()]
    speeds = [row["cuda"] for row in rows[:4]]
    gains = [row["cuda"] / row["sequential"] for row in rows[:4]]
    assert f"{min(speeds)} to {max(speeds)} TFLOP/s" in README
    assert f"{min(gains):.1f} to {max(gains):.1f} times" in README
    labels = re.findall(r">(\d+)</text>", (ROOT / "docs" / "h100.svg").read_text())
    assert [*map(int, labels)] == [row[name] for name in script["BARS"] for row in rows]


@pytest.mark.parametrize("page", ["README.md", "docs/layer.md"])
def test_the_snippet_for_the_layer_runs(page):
    [snippet] = [code for code in blocks(PAGES[ROOT / page], "python") if "GroupedMLP(" in code]
    torch.manual_seed(0)
    exec(snippet, names := {})
    assert names["y"].shape == names["tokens"].shape
    assert [weight.grad.any() for weight in names["layer"].parameters()] == [True, True]


def run_on_the_model(folder, arguments, snippet):
    """In a process of its own, because `enable()` cannot be undone."""
    os.chdir(folder)
    verdict = compare(*arguments)
    coverage.has_reported = False
    getLogger("moe_plugin").addHandler(StreamHandler(log := io.StringIO()))
    exec(snippet, names := {})
    return verdict, names["model"](torch.tensor(TOKENS)).logits.tolist(), log.getvalue()


@pytest.mark.slow
def test_the_readme_compares_and_loads_a_model(tmp_path):
    arguments = dict(calls(shell_lines(README)))["compare"]
    [snippet] = [code for code in blocks(README, "python") if "from_pretrained" in code]
    assert snippet in PAGES[ROOT / "docs" / "transformers.md"]
    stock = publish(tmp_path / MODEL)
    [((status, said), logits, log)] = on_ranks(1, run_on_the_model, tmp_path, arguments, snippet)
    assert status == 0, said
    assert re.search(r"(?s)moe_plugin \(torch\).*SequentialMLP.*PASSED", said)
    assert "moe_plugin runs 2 of the model's 2 MoE layers" in log
    torch.testing.assert_close(torch.tensor(logits), stock(torch.tensor(TOKENS)).logits)
