"""What the compiler makes of the shipped kernels."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from unittest import mock

import pytest
import torch

from moe_plugin import GroupedMLP, cli
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.cuda import compiler
from moe_plugin.backends.cuda.kernel import SOURCES, kernels_of_a_step, weight_gemm
from moe_plugin.backends.cuda.launch import CudaKernels
from moe_plugin.backends.cuda.tiles import built_in_tiles, tiles_for
from moe_plugin.bench.shapes import SHAPES
from scripts.kernel_report.__main__ import main
from scripts.kernel_report.cuda_kernels import compile_step, reports_on
from scripts.kernel_report.report import read_ptxas_log
from tests.support import exhaustive
from tests.support.cases import engine_of, step_on
from tests.support.cuda_12 import for_each_cuda_12, under_cuda_12
from tests.support.training import ROOT

BF16, CPU = torch.bfloat16, torch.device("cpu")
GEMMS = ["fc1_forward", "fc2_forward", "fc2_dgrad", "fc1_dgrad", "fc2_wgrad", "fc1_wgrad"]
LORA = [*(f"{name}_lora" for name in GEMMS[:4]), "narrow", "narrow_wgrad"]
SORT = ["count_slots", "place_slots", "unsort"]
# What every GEMM must contain, and the shared memory that the vendor documents for one block.
ARCHITECTURES = {
    "sm_80": ({"HMMA", "LDGSTS"}, 163 * 1024),
    "sm_90": ({"HGMMA", "UTMALDG"}, 227 * 1024),
    "sm_100": ({"UTCHMMA", "UTMALDG"}, 227 * 1024),
    "gfx942": ({"v_mfma"}, 64 * 1024),
    "sm_86": ({"HMMA", "LDGSTS"}, 99 * 1024),
    "sm_120": ({"HMMA", "UTMALDG"}, 99 * 1024),
}
MAIN = ["sm_80", "sm_90", "sm_100", "gfx942"]


def kernels(*arguments, backend="triton"):
    command = [sys.executable, "-m", "scripts.kernel_report", "--backend", backend, *arguments]
    return subprocess.check_output(command, text=True, cwd=ROOT)


def assert_cuda_kernels_are_sound(reports, architectures, *others):
    assert_sound(reports, architectures, ["plan", "probs_grad", *GEMMS, *others])


def assert_sound(reports, architectures, names):
    assert {(r["arch"], r["name"]) for r in reports} == {*itertools.product(architectures, names)}
    for report in reports:
        required, shared_limit = ARCHITECTURES[report["arch"]]
        assert report["spill_bytes"] == 0, report
        assert report["warnings"] == [], report  # a serialised wgmma is one
        assert report["shared_bytes"] <= shared_limit, report
        if report["name"] in GEMMS + LORA:
            assert required <= report["instructions"].keys(), report
        if report["name"] in GEMMS + LORA and report["arch"] == "sm_90":
            assert "UTMASTG" in report["instructions"], report
            # With fewer, the consumers would wait for ever for the registers that they ask for.
            assert report["registers"] == (232 + 232 + 40) // 3, report


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_cuda(arch, capsys):
    assert main(["--backend", "cuda", "--json", "--arch", arch]) == 0
    assert_cuda_kernels_are_sound(json.loads(capsys.readouterr().out), [arch])
    assert main(["--backend", "cuda", "--arch", arch]) == 0
    header, *rows = map(str.split, capsys.readouterr().out.splitlines())
    assert header[:3] == ["arch", "kernel", "registers"]
    assert [(row[0], row[3]) for row in rows] == [(arch, "0")] * 8


def hopper_reports():
    problem = SHAPES["fine-grained"].problem(BF16, torch.device("meta"))
    return [asdict(report) for report in compile_step(problem, "sm_90", routed=False)]


@for_each_cuda_12
def test_cuda_12_serialises_no_wgmma(version):
    assert_cuda_kernels_are_sound(under_cuda_12(version, hopper_reports), ["sm_90"])


def lora_reports(arch="sm_90"):
    """Only the kernels that LoRA adds, in the fused form, whose registers are the scarcer."""
    activation = Activation.named("swiglu")
    step = (built_in_tiles(arch, activation), activation, BF16, torch.float32, torch.float32)
    listed = kernels_of_a_step(*step, routed=True, fuses_gather=True, lora=True)
    return [asdict(report) for report in reports_on([k for k in listed if k.name in LORA], arch)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90"])
def test_cuda_with_lora(arch):
    assert_sound(lora_reports(arch), [arch], LORA)


@for_each_cuda_12
def test_cuda_12_with_lora(version):
    assert_sound(under_cuda_12(version, lora_reports), ["sm_90"], LORA)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90"])
def test_cuda_all_fills_the_cache_for_any_model(arch):
    assert cli.main(["kernels", "--backend", "cuda", "--arch", arch, "--all", "--lora"]) == 0
    idle = mock.Mock(encode=lambda tensor: bytes(128))
    idle.launch = lambda kernel, *_: launched.append(compiler.compiled(kernel, arch))
    for shape, probs in itertools.product(SHAPES.values(), (torch.float32, torch.bfloat16)):
        layer = GroupedMLP(2, 8, 8, shape.activation, shape.clamp, bias=shape.bias, dtype=BF16)
        tiles, launched = tiles_for(arch, shape.problem(BF16, None)), []
        cached = CudaKernels(engine_of(layer).problem, tiles, 2, idle)
        x = torch.empty(3, 8, dtype=BF16)
        with mock.patch.object(compiler, "_compile", side_effect=AssertionError("not cached")):
            step_on(cached, layer, x, torch.tensor([1, 2]), torch.empty(3, dtype=probs))
        assert len(launched) == 8
    fused = kernels_of_a_step(tiles, cached.problem.activation, BF16, BF16, BF16, *[True] * 3)
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError("not cached")):
        assert all(compiler.compiled(kernel, arch) for kernel in fused)  # it may be timed faster
    reports = json.loads(kernels("--json", "--all", "--rank", "16", "--arch", arch, backend="cuda"))
    assert_cuda_kernels_are_sound(reports, [arch], "gather", "combine", *SORT, *LORA)


def test_a_serialised_wgmma_would_be_reported(tmp_path):
    source = (SOURCES / "hopper.cuh").read_text()
    commit = "ptx::wgmma_commit();"
    assert source.count(commit) == 1
    shutil.copytree(SOURCES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "hopper.cuh").write_text(source.replace(commit, f"sums[0][0].at[0] *= 2; {commit}"))
    tiles = built_in_tiles("sm_90", Activation.named("swiglu"))
    kernel = weight_gemm("fc1_wgrad", tiles.fc1_wgrad, BF16, *[torch.float32] * 3)
    with mock.patch.object(compiler, "SOURCES", tmp_path):
        *_, warnings = read_ptxas_log(compiler._compile(kernel, "sm_90").log)
    assert any("GMMA" in warning or "wgmma" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--backend cuda --arch sm_100", "sm_100.*sm_90"),
        ("--backend cuda --dtype float32", "float32.*bfloat16"),
        ("--backend cuda --fp8 blockwise", "cuda has no FP8 kernels"),
        ("--fp8 blockwise --arch sm_80", "sm_80.*sm_90"),
        ("--rank 257", "257.*1 to 256"),
        ("--rank 16 --fp8 blockwise", "no FP8 kernels for LoRA"),
        ("--backend triton --all", "--all needs --backend cuda"),
    ],
)
def test_refusals(arguments, complaint, capsys):
    assert main(arguments.split()) != 0
    assert re.search(complaint, capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "architectures"),
    [
        ("fine-grained", ["sm_90"]),
        exhaustive("fine-grained", MAIN),
        exhaustive("gpt-oss", [*ARCHITECTURES]),
    ],
)
def test_half_precision(shape, architectures):
    reports = json.loads(kernels("--json", "--shape", shape, "--arch", *architectures))
    for arch in architectures:
        required, shared_limit = ARCHITECTURES[arch]
        found = {report["name"]: report for report in reports if report["arch"] == arch}
        assert found.keys() == {"plan", "probs_grad", *GEMMS}
        for name, report in found.items():
            assert report["registers"] > 0, report
            assert report["spill_bytes"] == 0, report
            assert report["shared_bytes"] <= shared_limit, report
            assert report["warnings"] == [], report
            assert name not in GEMMS or required <= report["instructions"].keys(), report
        if "UTMALDG" in required:
            for name in GEMMS:
                # The fc2 dgrad's epilogue goes by pointer on purpose.
                store = {"fc2_dgrad": None}.get(name, "UTMAREDG" if "wgrad" in name else "UTMASTG")
                assert store is None or store in found[name]["instructions"], found[name]
        if "LDGSTS" in required:  # the wgrad's transposed operand is pipelined like the other
            copies = {found[name]["instructions"]["LDGSTS"] for name in ("fc1_wgrad", "fc1_dgrad")}
            assert len(copies) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "architectures"),
    [
        (16, ["sm_90"]),
        exhaustive(16, [arch for arch in ARCHITECTURES if arch != "sm_90"]),
        exhaustive(1, MAIN),
        exhaustive(256, MAIN),
    ],
    ids=str,
)
def test_triton_with_lora(rank, architectures):
    arguments = ("--json", "--shape", "qwen3-30b", "--rank", str(rank), "--arch", *architectures)
    reports = json.loads(kernels(*arguments))
    narrow = {(r["arch"], r["name"]) for r in reports if r["name"].startswith("narrow")}
    assert narrow == {*itertools.product(architectures, ["narrow", "narrow_wgrad"])}
    for report in reports:
        assert (report["spill_bytes"], report["warnings"]) == (0, []), report
        assert report["shared_bytes"] <= ARCHITECTURES[report["arch"]][1], report


@pytest.mark.slow
@pytest.mark.parametrize("architectures", [["sm_90"], exhaustive([*ARCHITECTURES])])
def test_the_decoders(architectures):
    arguments = ("--json", "--decoders", "--shape", "gpt-oss", "--arch", *architectures)
    reports = json.loads(kernels(*arguments))
    assert [(r["arch"], r["name"]) for r in reports] == [
        *itertools.product(architectures, ["unpack", "unpack", "reorder"])
    ]
    for report in reports:
        assert (report["spill_bytes"], report["warnings"]) == (0, []), report
        assert report["shared_bytes"] <= ARCHITECTURES[report["arch"]][1], report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "recipe"),
    [
        ("deepseek-v3", "blockwise"),
        exhaustive("gpt-oss", "blockwise_hybrid"),
        exhaustive("tiny", "blockwise"),
    ],
)
def test_fp8(shape, recipe):
    reports = json.loads(kernels("--json", "--shape", shape, "--fp8", recipe))
    for arch, multiply in (("sm_90", "QGMMA"), ("sm_100", "UTCQMMA")):
        found = [report for report in reports if report["arch"] == arch]
        assert {report["name"] for report in found} > {"quantise_x", "quantise_weights", *GEMMS}
        for report in found:
            assert (report["spill_bytes"], report["warnings"]) == (0, []), report
            assert report["shared_bytes"] <= ARCHITECTURES[arch][1], report
            products = {name for name in report["instructions"] if "MMA" in name}
            assert products == ({multiply} if report["name"] in GEMMS else set()), report


@pytest.mark.exhaustive
def test_fp8_through_the_row_map_compiles_without_spills():
    reports = json.loads(kernels("--json", "--routed", "--shape", "gpt-oss", "--fp8", "blockwise"))
    assert {"gather", "combine", "quantise_x"} & {r["name"] for r in reports} == {
        "combine",
        "quantise_x",
    }
    assert all((r["spill_bytes"], r["warnings"]) == (0, []) for r in reports), reports


COMPILE_ACTIVATION = """
import sys, torch
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.interface import Problem
from scripts.kernel_report.triton_kernels import compile_step

name, arch, fp8 = sys.argv[1:]
activation = Activation.named(name, 7.0 if "clamp" in name else None)
sizes = (2816, 704) if "tanh" in name else (3584, 3072)  # Gemma 4's and Kimi K3's
recipe = Recipe.named(fp8 or None)
problem = Problem(16, *sizes, activation, torch.bfloat16, torch.device("meta"), recipe)
reports = compile_step(problem, arch, False, 32768)
assert len(reports) >= 8 and not any(r.spill_bytes or r.warnings for r in reports), reports
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("activation", ["tanh_geglu", "post_clamp_swiglu", "situ_glu"])
@pytest.mark.parametrize(("arch", "fp8"), [("sm_80", ""), ("sm_90", ""), ("sm_90", "blockwise")])
def test_tritons_other_activations_do_not_spill(activation, arch, fp8):
    command = [sys.executable, "-c", COMPILE_ACTIVATION, activation, arch, fp8]
    subprocess.check_call(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=ROOT)


@pytest.mark.slow
def test_no_fp32_kernel_uses_tensor_cores():
    _, *rows = kernels("--dtype", "float32", "--shape", "tiny", "--arch", "sm90a").splitlines()
    assert len(rows) == 8
    assert all(row.split()[0] == "sm_90" and row.split()[3] == "0" for row in rows)
    assert not any("MMA" in row for row in rows)  # they would round to tf32


COUNT_COMPILATIONS = """
import os, sys
import torch
from moe_plugin import GroupedMLP
from scripts.kernel_report.triton_kernels import compiling_kernels
from tests.support.cases import engine_of, step_on

for _ in range(int(sys.argv[2])):
    os.fork()  # which doubles the ranks
layer = GroupedMLP(4, 16, 16, bias=True, dtype=torch.bfloat16, fp8=sys.argv[1] or None)
compiled = []
kernels = compiling_kernels(engine_of(layer).problem, "sm_90", compiled)
totals = [1, 16, 128, 4096, *range(3, 5000, 109)]
for rows in totals:
    x = torch.empty(rows, 16, dtype=torch.bfloat16, requires_grad=True)
    probs = torch.empty(rows + 3)[rows % 3 :][:rows]  # at any alignment
    step_on(kernels, layer, x, torch.tensor([rows // 3, 0, rows // 2, 0]), probs)
hashes = " ".join(sorted({kernel.hash for _, kernel in compiled}))
os.write(1, f"{len(totals)} {len(compiled)} {hashes}\\n".encode())
"""


@pytest.mark.parametrize(
    ("fp8", "forks", "launched", "distinct"),
    [("", 1, 8, 8), exhaustive("", 2, 8, 8), exhaustive("blockwise", 0, 14, 13)],
)
@pytest.mark.slow
def test_few_launches_and_no_compilation_as_counts_change_in_a_shared_cache(
    tmp_path, fp8, forks, launched, distinct
):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COUNT_COMPILATIONS, fp8, str(forks)]
    outputs = subprocess.check_output(command, env=environment, cwd=ROOT, text=True).splitlines()
    assert outputs == outputs[:1] * 2**forks
    steps, launches, *compiled = outputs[0].split()
    assert (int(steps), int(launches), len(compiled)) == (50, launched * 50, distinct)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cuda", exhaustive("triton")])
def test_the_fused_gather_compiles_without_spills(backend, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_FUSED_GATHER", "1")
    chips = ["--arch", "sm_90", "sm_80"]
    reports = json.loads(kernels("--routed", "--json", *chips, backend=backend))
    assert {report["name"] for report in reports} >= {"combine", *SORT, *GEMMS}
    for report in reports:
        assert (report["spill_bytes"], report["warnings"]) == (0, []), report
        if report["arch"] == "sm_90" and report["name"] in GEMMS:
            gathers = report["name"] not in ("fc2_forward", "fc1_dgrad")
            assert ("LDGSTS" in report["instructions"]) == gathers, report
