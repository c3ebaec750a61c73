#!/usr/bin/env python3
"""Makes the tables of docs/performance.md, and its chart, from the JSON files in docs/results/."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from moe_plugin.bench.chart import draw
from moe_plugin.bench.results import Result

_GENERATED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_VERSIONS = ("python", "torch", "triton", "megatron-core", "transformer-engine")
# For each mode: the figure, and what it is.
_FIGURES = {
    "experts": ("step_tflops", "The experts, forward and backward, in TFLOP/s"),
    "layer": ("step_tflops", "A whole `MoELayer`, forward and backward, in TFLOP/s"),
    "step": ("step_ms", "A whole training step, in ms"),
    "lora": ("step_ms", "transformers' experts with LoRA, forward and backward, in ms / peak MiB"),
    "packed": ("step_ms", "Frozen experts, in MiB of weights / further MiB at a step's peak / ms"),
    "host": ("host_ms", "The host's work for a step, in ms, over a driver that launches nothing"),
}

Document = dict[str, Any]


def main(docs: Path) -> None:
    documents = read_documents(docs)
    page = docs / "performance.md"
    page.write_text(_GENERATED.sub(lambda _: tables(documents), page.read_text()))
    timed = [each for each in documents.values() if each.get("mode") in ("experts", "layer")]
    timed = [each for each in timed if each.get("ranks", 1) == 1]
    if timed:  # a GPU's if there is one, and the whole layer before the experts
        best = max(timed, key=lambda each: (each["device"] != "CPU", each["mode"] == "layer"))
        results = [Result(**result) for result in best["results"]]
        draw(results, f"{best['mode']}, {best['dtype']}, {_chip(best)}", docs / "results/chart.png")


def read_documents(docs: Path) -> dict[str, Document]:
    paths = sorted(docs.glob("results/**/*.json"))
    return {path.relative_to(docs).as_posix(): json.loads(path.read_bytes()) for path in paths}


def tables(documents: dict[str, Document]) -> str:
    by_chip: dict[str, dict[str, Document]] = defaultdict(dict)
    for name, document in sorted(documents.items(), key=lambda item: item[1]["device"] == "CPU"):
        by_chip[_chip(document)][name] = document
    blocks = []
    for chip, its in by_chip.items():
        blocks.append(f"### {chip}")
        blocks += [_benchmark(name, each) for name, each in its.items() if "results" in each]
        if checks := [(name, each) for name, each in its.items() if "verdict" in each]:
            rows = [(f"[{c['part']}]({name})", c["verdict"], c["tests"]) for name, c in checks]
            blocks.append(_table(("Check", "Verdict", "Tests"), rows))
    return "".join(f"\n{block}\n" for block in blocks) + "\n"


def _benchmark(name: str, document: Document) -> str:
    figure, title = _FIGURES[document["mode"]]
    if on_ranks := document.get("ranks", 1) > 1:
        figure = "step_ms"
        title = f"A whole `MoELayer` on {document['ranks']} ranks, in ms / MiB sent by each"
    cells: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in document["results"]:
        shown = "failed" if result["failure"] else f"{result[figure]:.3g}"
        if on_ranks and not result["failure"]:
            shown = f"{result[figure]:.4g} / {result['sent_bytes'] / 2**20:.3g}"
        if document["mode"] == "lora" and not result["failure"]:
            shown = f"{result[figure]:.4g} / {result['peak_bytes'] / 2**20:.4g}"
        column = result["counts" if document["mode"] == "packed" else "contestant"]
        if document["mode"] == "packed" and not result["failure"]:
            sizes = (result[name] / 2**20 for name in ("weight_bytes", "peak_bytes"))
            shown = " / ".join(f"{value:.4g}" for value in (*sizes, result[figure]))
        cells[result["shape"], column].append(shown)
    if not cells:
        return f"[{name}]({name}) holds no result."
    shapes, contestants = ([*dict.fromkeys(column)] for column in zip(*cells, strict=True))
    rows = [[f"`{shape}`", *(" / ".join(cells[shape, c]) for c in contestants)] for shape in shapes]
    counts = " with balanced / skewed counts" * (document["mode"] == "experts")
    versions = ", ".join(f"{key} {document[key]}" for key in _VERSIONS if document.get(key))
    setting = f"{document['dtype']}, {document['threads']} thread(s), {versions}"
    setting += f", {document['simd']}" if document["device"] == "CPU" and "simd" in document else ""
    setting += ", in the `per_expert` layout" * (document.get("layout") == "per_expert")
    setting += ", with the router in that dtype" * (not document.get("fp32_router", True))
    setting += f", rank {document['lora_rank']}" if "lora_rank" in document else ""
    setting += f", {document['layers']} layer(s)" if "layers" in document else ""
    table = _table(["Shape", *(f"`{contestant}`" for contestant in contestants)], rows)
    return f"{title}{counts} ([{name}]({name}); {setting}):\n\n{table}"


def _chip(document: Document) -> str:
    return document["cpu"] if document["device"] == "CPU" else document["device"]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs")
