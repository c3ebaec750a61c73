"""`moe_mlp_glu_interleave_size`, against the real `TEGroupedMLP` and Megatron's trainer's files."""

import pytest
import torch

from tests.support.gpt_job import Job, experts_of, gpt
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks

BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "moe_grouped_gemm": True, "num_layers": 1}
BF16 |= {"expert_model_parallel_size": 2, "init_method_std": 0.5}


def pass_around(folder, plugin):
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.training.ckpt import glu_checkpointing as glu

    def state(model):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        return {"model": model.sharded_state_dict(metadata={"dp_cp_group": group})}

    turns, results = [(False, 4), (plugin, 2), (False, None), (plugin, None), (False, 2)], []
    for turn, (experts, size) in enumerate(turns):
        with gpt(experts, on_te=True, moe_mlp_glu_interleave_size=size, **BF16) as model:
            if turn:
                loaded = dist_checkpointing.load(state(model), str(folder / str(turn - 1)))
                loaded = glu.prepare_glu_checkpoint_for_load(loaded, model.config)
                model.load_state_dict(loaded["model"])
            (folder / str(turn)).mkdir(exist_ok=True)
            saved = glu.prepare_glu_checkpoint_for_save(state(model), model.config)
            dist_checkpointing.save(saved, str(folder / str(turn)))
            kind = type(experts_of(model)[0]).__name__
            assert kind == ("FusedExperts" if experts else "TEGroupedMLP")
            assert not experts or experts_of(model)[0].backend_name == experts["backend"]
            results.append(Job(with_ddp(model, model.config)).step(0))
    for result in results[1:]:
        assert result == pytest.approx(results[0], rel=1e-2), results
    assert results[2] == results[4] == results[0]  # the weights came back bit for bit


@pytest.mark.parametrize(
    "plugin", [{"backend": "te"}, {"backend": "triton", "layout": "stacked"}], ids=str
)
def test_checkpoints_pass_to_and_from_megatrons_experts(tmp_path, plugin):
    on_ranks(2, pass_around, tmp_path, plugin)
