import pytest
import torch

from moe_plugin.megatron.compat.cpu import run_megatron_on_cpu
from tests.support.ranks import on_ranks


def draw_inside_and_outside_the_parallel_region():
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    with tensor_parallel.get_cuda_rng_tracker().fork():
        inside = torch.rand(1).item()
    return inside, torch.rand(1).item()


def test_tensor_parallel_ranks_have_their_own_generators_as_on_gpus():
    first, second = on_ranks(2, draw_inside_and_outside_the_parallel_region)
    assert first[0] != second[0]
    assert first[1] == second[1]


def devices_under_meta():
    with torch.device("meta"):
        made = torch.empty(1), torch.zeros(1), torch.arange(2), torch.tensor(1), torch.full((1,), 2)
    return {tensor.device.type for tensor in made}


def test_a_default_device_still_applies():
    assert on_ranks(1, devices_under_meta) == [{"meta"}]


def test_it_never_starts_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(RuntimeError, match="machines with no GPU"):
        run_megatron_on_cpu()
