"""`moe-plugin bench --mode packed`. Only the test on an H100 judges a time."""

from unittest import mock

import pytest
import torch

from moe_plugin.backends.torch import kernels
from moe_plugin.backends.torch.decoding import decoded_expert
from moe_plugin.bench import report
from moe_plugin.bench.modes import packed
from moe_plugin.bench.results import Task
from moe_plugin.bench.shapes import SHAPES, Shape
from moe_plugin.cli import main
from tests.support import exhaustive


def race(shape, backend="torch", repeats=1, **options):
    return packed.race(Task("shape", shape, torch.bfloat16, repeats, [backend], **options))


@pytest.mark.parametrize("layers", [1, exhaustive(10)])
def test_packed_weights_take_their_share_of_the_memory_and_one_buffer(layers):
    mxfp4, fp8, expanded = results = race(Shape(128, 128, 4, 8), layers=layers)
    assert [(r.counts, r.contestant, r.failure) for r in results] == [
        (name, "torch", None) for name in ("mxfp4", "fp8", "expanded")
    ]
    assert expanded.weight_bytes == layers * 4 * 3 * 128 * 128 * 2
    for result, share in ((mxfp4, 0.27), (fp8, 0.51)):
        assert result.relative_error == 0
        assert result.weight_bytes < share * expanded.weight_bytes
        assert result.peak_bytes < expanded.peak_bytes + 256 * 128 * 8  # one expert's fc1
        assert result.speedup == {"expanded": expanded.step_ms / result.step_ms}


def test_a_wrong_decoder_is_reported_in_place_of_a_time():
    with mock.patch.object(kernels, "decoded_expert", lambda *each: decoded_expert(*each) * 1.01):
        results = race(Shape(32, 32, 2, 4), peers=[])
    assert [(r.failure[:8], r.step_ms) for r in results] == [("wrong by", None)] * 2


def test_layers_applies_to_no_other_mode(capsys):
    assert main(["bench", "--layers", "2"]) == 2
    assert "--layers applies only to --mode packed" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-30b"])
def test_the_target_on_an_h100(name):
    if not any(chip in torch.cuda.get_device_name() for chip in ("H100", "H200")):
        pytest.skip("the target is set for an H100")
    assert SHAPES[name].rows == 2048 * SHAPES[name].num_experts
    *formats, expanded = results = race(SHAPES[name], "auto", repeats=10)
    print(report.shape_report(name, results))
    assert [(each.contestant, each.failure) for each in results] == [("cuda", None)] * 3
    assert all(each.step_ms <= 1.2 * expanded.step_ms for each in formats)
