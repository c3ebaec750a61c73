"""Direct launches against Triton's own, byte for byte, as a stand-in for libcuda receives them.

The functions named `in_worker_...` run in a process that has the stand-in, and no interpreter.
"""

import contextlib
import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from moe_plugin import GroupedMLP
from moe_plugin.backends import shared_engine
from moe_plugin.backends.interface import Prepared
from moe_plugin.bench.worker import Worker
from scripts.host_time.idle_gpu import idle_driver_for_new_processes
from tests.support.cases import engine_of
from tests.support.training import made_once

pytestmark = pytest.mark.smoke
BF16, CPU, HOPPER = torch.bfloat16, torch.device("cpu"), (9, 0)


@contextlib.contextmanager
def idle_worker():
    with idle_driver_for_new_processes(), contextlib.closing(Worker(patience=None)) as worker:
        yield worker


def in_worker_everyday_cases():
    """One process for all, which also shares what they compile. Two of them leave a hook behind."""
    import triton

    from tests.support.observed_gpu import observed_launches

    outcomes = {}
    for name, case in {
        "kinds": in_worker_probe_every_kind,
        "layer": lambda: in_worker_steps(HOPPER, None, FEW_CHANGES),
        "peer": in_worker_benchmark_peer,
        "fp32": in_worker_ptx_of_an_fp32_gemm,
        "threads": in_worker_backward_on_new_threads,
        "special": in_worker_special_cases,
    }.items():
        shared_engine.cache_clear()
        observed_launches(HOPPER).clear()
        triton.knobs.runtime.launch_enter_hook.calls.clear()
        outcomes[name] = copy.copy(case())
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    def make(file):
        with idle_worker() as worker:
            file.write_bytes(pickle.dumps(worker.call(in_worker_everyday_cases)))

    return pickle.loads(made_once(tmp_path_factory, "dispatch", make).read_bytes())


def assert_pairs_agree(launches, count):
    assert len(launches) == 2 * count
    assert launches[::2] == launches[1::2]
    assert all(launch.stream == 0x57EA and launch.parameters for launch in launches)


def in_worker_probe_every_kind():
    from moe_plugin.backends.triton import descriptors
    from moe_plugin.backends.triton.kernel import Kernel
    from tests.support.observed_gpu import BothWays, observed_launches, probe

    launches, dispatch = observed_launches(HOPPER), BothWays(CPU)
    floats, halves = torch.empty(16, 64), torch.empty(16, 64, dtype=BF16)
    pointers = [floats, floats[4:], floats[0, 1:], torch.nn.Parameter(floats), halves, None]
    described = [
        descriptors.of_rows(matrix.dtype, 64, (rows, 32))(matrix)
        for matrix, rows in ((floats, 8), (floats[8:], 8), (floats, 16), (halves, 8))
    ]
    operands = [*((pointer, None) for pointer in pointers), *((floats, d) for d in described)]
    kernels = [Kernel("probe", probe, SCALE=scale, num_warps=scale) for scale in (1, 2)]
    for kernel, pair, number in itertools.product(kernels, operands, (1, 16, 17, 2**30)):
        dispatch.launch(kernel, number % 5 + 1, (*pair, number))
    return launches


def test_each_kind_of_argument_takes_the_form_that_triton_would(outcomes):
    launches = outcomes["kinds"]
    assert_pairs_agree(launches, 2 * 10 * 4)
    assert len({launch.function for launch in launches}) == 2 * 7


def in_worker_steps(capability, fp8, changes):
    """Steps that share one dispatch, each with a change that a stale form would get wrong."""
    from moe_plugin.backends.triton import dispatch
    from tests.support.observed_gpu import BothWays, observed_launches

    launches = observed_launches(capability)
    for rows, change in enumerate(changes, start=15):
        layout = "per_expert" if change == "per_expert" else "stacked"
        with mock.patch.object(dispatch, "DirectDispatch", BothWays):
            layer = GroupedMLP(
                3,
                32,
                16,
                bias=change != "no_bias",
                fp8=fp8,
                backend="triton",
                layout=layout,
                dtype=BF16,
            )
        for name, parameter in layer.named_parameters():
            if change.startswith("main_grad"):
                parameter.main_grad = parameter.detach().to(
                    BF16 if "bf16" in change else torch.float32
                )
                parameter.overwrite_main_grad = "overwritten" in change
            if change == "odd_bias" and "bias" in name:
                parameter.data = parameter.new_empty(parameter.numel() + 1)[1:].view_as(parameter)
            parameter.requires_grad_(change != "frozen" or "bias" in name)
        x = torch.empty(rows, 32, dtype=BF16, requires_grad=True)
        probs = torch.empty(rows, dtype=BF16 if change == "bf16_probs" else torch.float32)
        layer(x, [rows // 2, 0, 3], probs).backward(x)
    return launches


FEW_CHANGES = ["none", "main_grad", "none"]
EVERY_CHANGE = [
    *("none", "main_grad", "main_grad_overwritten", "main_grad_bf16", "bf16_probs", "odd_bias"),
    *("no_bias", "frozen", "per_expert", "none"),
]


def test_a_layer_launches_what_triton_would(outcomes):
    assert_pairs_agree(outcomes["layer"], len(FEW_CHANGES) * 8)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("capability", "fp8", "changes"),
    [
        (HOPPER, None, EVERY_CHANGE),
        ((8, 0), None, EVERY_CHANGE),
        (HOPPER, "blockwise_hybrid", EVERY_CHANGE[::3]),
    ],
    ids=["sm_90", "sm_80", "fp8"],
)
def test_so_it_does_after_every_change(capability, fp8, changes):
    with idle_worker() as worker:
        launches = worker.call(in_worker_steps, capability, fp8, changes)
    assert_pairs_agree(launches, len(changes) * (14 if fp8 else 8))


def in_worker_backward_on_new_threads():
    import triton

    from tests.support.observed_gpu import observed_launches

    launches = observed_launches(HOPPER)
    layer = GroupedMLP(3, 32, 16, bias=True, backend="triton", dtype=BF16)
    x, probs = torch.empty(9, 32, dtype=BF16, requires_grad=True), torch.empty(9)
    layer(x, [4, 0, 5], probs).backward(x)  # loading a kernel would bind a context
    for profiled in (False, True):  # directly, then through Triton's dispatch
        if profiled:
            triton.knobs.runtime.launch_enter_hook.add(mock.Mock())
        with ThreadPoolExecutor(1) as thread:
            thread.submit(layer(x, [4, 0, 5], probs).backward, x).result()
    return len(launches)


def test_backward_runs_on_a_thread_with_no_context_as_autograd_has_for_a_gpu(outcomes):
    assert outcomes["threads"] == 3 * 8


def in_worker_benchmark_peer():
    from moe_plugin.backends.triton.dispatch import Dispatch
    from moe_plugin.bench import contestants, shapes, workload

    work, launches = workload.Workload(shapes.Shape(32, 16, 3, 9, bias=True), BF16, CPU), {}
    for name in ("triton_dispatch", "triton"):
        with mock.patch.object(Dispatch, "launch") as through_triton:
            contestants.build_experts(name, work).forward(work.x, work.balanced, work.probs)
        launches[name] = through_triton.call_count
    return launches


def test_the_benchmark_has_a_peer_that_goes_through_tritons_dispatch(outcomes):
    assert outcomes["peer"] == {"triton_dispatch": 3, "triton": 0}


def in_worker_ptx_of_an_fp32_gemm():
    kernels = engine_of(GroupedMLP(1, 8, 8, backend="triton")).kernels
    groups, weight = kernels.group(torch.tensor([1]), 1), torch.empty(1, 16, 8)
    kernels.fc1_dgrad(groups, torch.empty(1, 16), Prepared(weight))
    return [*kernels.dispatch._forms.values()][-1].compiled.asm["ptx"]


def test_fp32_is_not_rounded_to_tf32(outcomes):
    assert "fma.rn.f32" in outcomes["fp32"]
    assert "mma" not in outcomes["fp32"]


def in_worker_special_cases():
    import triton
    from triton.tools.tensor_descriptor import TensorDescriptor

    from moe_plugin.backends.triton.dispatch import Dispatch, dispatch_for
    from moe_plugin.backends.triton.kernel import Kernel
    from tests.support.observed_gpu import observed_launches, probe

    launches, dispatch = observed_launches(HOPPER), dispatch_for("sm_90", CPU)
    kernel, args = Kernel("probe", probe, SCALE=1), (torch.empty(256), None, 5)

    unlisted = TensorDescriptor.from_tensor(torch.empty(1, 1, 8, 32), [1, 1, 8, 32])
    for name, unkeyed in ("descriptor", (None, unlisted, 5)), ("pointer", (16, None, 5)):
        with pytest.raises(TypeError, match=f"compiled for this {name} and then run for others"):
            dispatch.launch(kernel, 1, unkeyed)

    dispatch.launch(kernel, 1, args)
    with mock.patch.object(Dispatch, "launch") as through_triton:
        dispatch.launch(kernel, 1, args)
        assert (len(launches), through_triton.call_count) == (2, 0)
        with mock.patch.object(triton.runtime.driver.active, "get_current_device", return_value=1):
            dispatch.launch(kernel, 1, args)
        assert (len(launches), through_triton.call_count) == (2, 1)

    profiler = mock.Mock()
    triton.knobs.runtime.launch_enter_hook.add(profiler)
    dispatch.launch(kernel, 1, args)
    return [call.args[0].get()["name"] for call in profiler.call_args_list]


def test_what_the_key_cannot_hold_is_refused_or_left_to_triton(outcomes):
    assert outcomes["special"] == ["probe"]


@pytest.mark.parametrize(
    ("arch", "version", "kind"),
    [
        ("sm_90", "3.6.0", "DirectDispatch"),
        ("sm_80", "3.9.1+git", "DirectDispatch"),
        ("sm_90", "3.99.0", "Dispatch"),
        ("gfx942", "3.6.0", "Dispatch"),
    ],
)
def test_launches_are_direct_only_where_the_rules_are_known(arch, version, kind, monkeypatch):
    import triton

    from moe_plugin.backends.triton.dispatch import dispatch_for

    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(triton.runtime, "driver", None)  # which the choice must not start
    assert type(dispatch_for(arch, CPU)).__name__ == kind
