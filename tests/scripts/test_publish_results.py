import json
import runpy
from dataclasses import asdict

from moe_plugin.bench.results import Result
from tests.support.training import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts" / "publish_results.py"))


def test_the_docs_show_the_results_that_are_committed():
    documents = SCRIPT["read_documents"](ROOT / "docs")
    assert documents
    assert SCRIPT["tables"](documents) in (ROOT / "docs" / "performance.md").read_text()


def test_new_results_replace_the_tables_and_nothing_else(tmp_path):
    results = [
        Result("s", "balanced", "cuda", step_ms=1, step_tflops=611.4),
        Result("s", "skewed", "cuda", step_ms=1, step_tflops=590),
        Result("s", "balanced", "loop", failure="lost"),
    ]
    header = {"device": "A GPU", "mode": "experts", "dtype": "bfloat16", "threads": 1}
    check = {"device": "A GPU", "part": "train", "verdict": "FAILED", "tests": "1 failed"}
    (folder := tmp_path / "results").mkdir()
    (folder / "bench.json").write_text(json.dumps(header | {"results": [*map(asdict, results)]}))
    (folder / "train.json").write_text(json.dumps(check))
    page = tmp_path / "performance.md"
    page.write_text("Before\n<!-- results -->\nold\n<!-- end of results -->\nAfter\n")
    SCRIPT["main"](tmp_path)

    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], "old" in lines) == ("Before", "After", False)
    assert "### A GPU" in lines
    assert "| `s` | 611 / 590 | failed |" in lines
    assert "| [train](results/train.json) | FAILED | 1 failed |" in lines
    assert (folder / "chart.png").stat().st_size > 1000
