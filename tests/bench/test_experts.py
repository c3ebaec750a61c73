"""The experts' race, in this process. No test here judges a time."""

import json
from unittest import mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from moe_plugin.backends import select_backend
from moe_plugin.backends.activation import ACTIVATIONS, Activation
from moe_plugin.bench import contestants, footprint, report, timing
from moe_plugin.bench.contestants import peers
from moe_plugin.bench.modes import experts
from moe_plugin.bench.results import Result, Task
from moe_plugin.bench.shapes import SHAPES, Shape, shape_named
from moe_plugin.bench.workload import Workload
from moe_plugin.cli import main
from moe_plugin.installed import current_device

PLAIN = ["loop", "grouped_mm", "dense", "gemms"]


def race(shape=SHAPES["tiny"], peers=PLAIN, backends=("torch",), dtype=torch.bfloat16):
    results = experts.race(Task("shape", shape, dtype, 2, backends and list(backends), peers))
    return {(result.contestant, result.counts): result for result in results}


def test_the_command_checks_and_times_every_contestant(tmp_path, capsys):
    path = tmp_path / "results.json"
    arguments = ["--shape", "tiny", "--backend", "torch", "--peer", *PLAIN, "--repeats", "1"]
    assert main(["bench", *arguments, "--output", str(path)]) == 0
    document, printed = json.loads(path.read_text()), capsys.readouterr().out
    assert document["device"] in printed
    assert document["torch"] == torch.__version__
    results = {(result["contestant"], result["counts"]): result for result in document["results"]}
    assert list(results) == [
        *((n, c) for c in ("balanced", "skewed") for n in ("torch", "torch-grad", *PLAIN[:2])),
        ("dense", "dense"),
        ("gemms", "dense"),
    ]
    for (name, _), result in results.items():
        assert name in printed
        assert result["failure"] is None
        assert (result["relative_error"] is None) == (name == "gemms")
        assert 0 < result["forward_ms"] < result["step_ms"]
        assert name == "torch-grad" or result["dgrad_ms"] > 0
        flops = 18 * 256 * 64 * 32
        assert result["step_tflops"] * 1e9 * result["step_ms"] == pytest.approx(flops)
    ours = results["torch", "skewed"]
    assert len(ours["kernel_ms"]) == 7
    for name, counts, rivals in (
        ("torch", "dense", PLAIN[2:]),
        ("torch-grad", "skewed", PLAIN[:2]),
    ):
        ours = results[name, "skewed"]
        ratios = {each: results[each, counts]["step_ms"] / ours["step_ms"] for each in rivals}
        assert ours["speedup"] == pytest.approx(ratios)


@pytest.mark.parametrize("name", ["torch", "torch-grad", "loop", "grouped_mm"])
def test_only_those_whose_users_have_a_main_grad_pay_for_one(name):
    work = Workload(SHAPES["tiny"], torch.bfloat16, current_device())
    experts.autograd_step(
        contestants.build_experts(name, work), work, work.balanced, timing.unmarked
    )
    assert [bool(grad.any()) for grad in work.main_grads.values()] == [name == "torch"] * 4


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_peers_agree_on_every_activation(activation):
    results = race(
        Shape(16, 8, 3, 40, activation, bias=True), ["loop", "dense"], dtype=torch.float32
    )
    assert [result.failure for result in results.values()] == [None] * 7


@pytest.mark.parametrize(("layout", "parameters"), [("stacked", 4), ("per_expert", 4 * 3)])
def test_our_contestants_have_the_layout_asked_for(layout, parameters):
    task = Task("s", Shape(16, 8, 3, 40, bias=True), torch.float32, 1, ["torch"], [], layout=layout)
    seen = set()
    with register_module_forward_hook(lambda layer, *_: seen.add(len([*layer.parameters()]))):
        results = experts.race(task)
    assert [(r.failure, r.relative_error < 1e-5) for r in results] == [(None, True)] * 2
    assert max(seen) == parameters


def test_by_default_every_backend_that_can_run_takes_part():
    def runnable(hidden_size):
        problem = Shape(hidden_size, 8, 2, 8).problem(torch.bfloat16, current_device())
        return contestants.runnable_backends(problem)

    assert runnable(16)[-2:] == ["triton", "torch"]
    assert runnable(12) == ["torch"]


def wrong_dp(factor):
    return lambda x, probs, calls: probs.register_hook(lambda grad: grad * factor)


def raises_on_call(number):
    def fault(x, probs, calls):
        if calls >= number:
            raise KeyError("lost")

    return fault


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (wrong_dp(1.1), "wrong by 0.1"),
        (wrong_dp(float("nan")), "wrong by nan"),
        (raises_on_call(1), "KeyError: 'lost'"),
        (raises_on_call(8), "KeyError: 'lost'"),  # once timing has begun
    ],
)
def test_a_failing_contestant_has_no_times_and_hides_no_other(monkeypatch, fault, reason):
    build, calls = contestants.build_experts, []

    def sabotaged(name, work):
        experts = build(name, work)

        def forward(x, counts, probs):
            calls.append(None)
            fault(x, probs, len(calls))
            return experts.forward(x, counts, probs)

        return experts._replace(forward=forward) if name == "torch" else experts

    monkeypatch.setattr(contestants, "build_experts", sabotaged)
    results = race(peers=["loop"])
    assert reason in results["torch", "skewed"].failure
    assert results["torch", "skewed"].step_ms is None
    assert results["loop", "skewed"].step_ms > 0
    assert reason in report.shape_report("tiny", list(results.values()))


def test_memory_is_what_the_layer_needs_and_grows_with_the_rows():
    def footprint_at(rows):
        ours = race(Shape(64, 32, 4, rows), peers=[], dtype=torch.float32)["torch", "balanced"]
        assert ours.saved_bytes == pytest.approx(4 * rows * (64 + 2 * 32 + 1), rel=0.01)
        return ours.peak_bytes

    assert 1 < footprint_at(5120) / footprint_at(512) <= 11


def test_allocated_tells_what_is_held_from_the_peak():
    device = current_device()
    kept = footprint.allocated(lambda: torch.zeros(4096, device=device)[:1024].clone(), device)
    assert kept == (4 * 1024, 4 * 5120)


def test_gpu_samples_run_steps_back_to_back_between_events():
    """On a pretend device, whose clock moves only when a step runs."""
    clock, waits = [0.0], []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = clock[0]

        def synchronize(self):
            waits.append(self.time)

        def elapsed_time(self, end):
            return end.time - self.time

    def step(mark):
        for lap, milliseconds in (("forward", 2), ("backward", 3)):
            clock[0] += milliseconds
            mark(lap)

    timed = timing.Timed("pretend", step)
    with (
        mock.patch.object(torch.cuda, "Event", Event),
        mock.patch.object(timing, "_ballast", return_value=torch.eye(2)),
    ):
        timing.time_in_turns([timed], 2, torch.device("cuda"))
    assert timed.failure is None
    assert waits == [5, 30, 55]  # one step to warm up, then five to a sample
    assert (timed.totals, timed.lap_ms()) == ([5, 5], {"forward": 2, "backward": 3})


@pytest.mark.parametrize(
    "activation", [Activation.named("quick_geglu", 1.0, 1.0), Activation.named("gelu")]
)
def test_the_dense_ceilings_activation_kernel(activation):
    from moe_plugin.bench.contestants import dense_activation

    device = current_device()
    select_backend("triton", Shape(8, 8, 1, 1).problem(torch.float32, device))  # its interpreter
    torch.manual_seed(0)
    h = torch.randn(11, activation.halves * 264, device=device, requires_grad=True)
    probs = torch.rand(11, device=device, requires_grad=True)
    g = torch.randn(11, 264, device=device)
    a = peers.activate(activation, h, probs[:, None])
    dh, dp = torch.autograd.grad(a, (h, probs), g)
    inputs = (activation, h.detach(), probs.detach())
    torch.testing.assert_close(dense_activation.in_one_pass(*inputs, None), [a])
    torch.testing.assert_close(dense_activation.in_one_pass(*inputs, g), [dh, a, dp])


def test_launches_are_tabled_by_shape_and_contestant():
    results = [
        Result("a", "balanced", "triton", launches=9),
        Result("b", "dense", "gemms", launches=6),
    ]
    rows = [line.split() for line in report.launches_report(results).splitlines()[1:]]
    assert rows == [["launches", "a", "step", "triton", "gemms"], ["a", "9", "-"], ["b", "-", "6"]]
    assert "not counted" in report.launches_report([Result("a", "balanced", "triton")])


def test_the_chart_names_everyone_who_was_timed(tmp_path):
    from moe_plugin.bench.chart import draw

    results = [*race().values(), Result("other", "balanced", "cuda", failure="lost")]
    draw(results, "a title", tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert all(name in drawn for name in ("a title", "torch", *PLAIN))
    assert "cuda" not in drawn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape mixtrall", "--shape mixtrall is not known; use one of qwen3-30b"),
        ("--shape 64x32x0x256", "as in 256x128x64x8192"),
        ("--repeats 0", "--repeats=0 is not valid"),
        ("--mode layer --peer dense", "--mode layer has no --peer dense; use sequential"),
        ("--mode step", "such as `tiny`"),
        ("--mode step some/model", "`finetune training.init_from=some/model`"),
        ("tiny --shape tiny", "tiny and --shape both give the sizes"),
        ("--ep 2", "--ep 2 applies to a MODEL"),
        ("tiny --tokens 0", "--tokens=0 is not valid"),
        ("--tune 5 --layout per_expert", "--layout does not apply to --tune"),
        ("--tune nan --output tiles.json", "--tune nan is not valid"),
        ("--tune 5", "pass --output tiles.json"),
        ("--chart chart.txt", "name a .png"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_shape_can_be_spelled_out():
    assert shape_named("256x128x64x8192") == Shape(256, 128, num_experts=64, rows=8192)
    assert shape_named("8x8x1x5").counts(skewed=True).tolist() == [5]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_counts_fill_the_rows_and_skew_leaves_experts_empty(shape):
    balanced, skewed = shape.counts(skewed=False), shape.counts(skewed=True)
    assert balanced.sum() == skewed.sum() == shape.rows
    assert balanced.min() == balanced.max() < skewed.max() / 2
    assert skewed.min() == 0
