"""A wrong argument gets an error that names the value and the remedy."""

import re

import pytest
import torch

from moe_plugin import GroupedMLP
from tests.support.cases import give_main_grads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_experts": 0}, "num_experts=0 is not valid; use a positive integer"),
        ({"hidden_size": 8.0}, "hidden_size=8.0 is not valid; use a positive integer"),
        ({"activation": "relu"}, "activation='relu' is not supported; use one of 'swiglu'"),
        ({"activation": "gelu", "clamp": 7}, "clamp=7 needs a gated activation"),
        ({"activation": "squared_relu", "linear_offset": 1}, "linear_offset=1 needs a gated"),
        ({"softcaps": (4, 25)}, "needs activation='situ_glu', not 'swiglu'"),
        ({"activation": "situ_glu", "clamp": 7}, "takes no clamp=7; use softcaps"),
        ({"activation": "situ_glu", "softcaps": 4}, "softcaps=4 is not valid; use a positive"),
        ({"activation": "situ_glu", "softcaps": (4, 0)}, "is not valid; use a positive number for"),
        ({"clamp": -1}, "clamp=-1 is not valid; use a positive number"),
        ({"linear_offset": float("nan")}, "linear_offset=nan is not valid; use a number"),
        ({"bias": "no"}, "bias='no' is not supported; use one of True, False"),
        ({"layout": "flat"}, "layout='flat' is not supported; use one of 'stacked', 'per_expert'"),
        ({"backend": "cutlass"}, "backend='cutlass' is not supported; use one of 'auto'"),
        ({"dtype": torch.int8}, "dtype=torch.int8 is not supported; use one of torch.bfloat16"),
        ({"fp8": True}, "fp8=True is not supported"),
    ],
)
def test_construction(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        GroupedMLP(**{"num_experts": 2, "hidden_size": 8, "ffn_hidden_size": 8, **options})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(5, 9)}, "x has shape (5, 9); pass [rows, 8], sorted by expert"),
        ({"x": torch.ones(1, 5, 8)}, "x has shape (1, 5, 8); pass [rows, 8]"),
        (
            {"x": torch.ones(5, 8).half()},
            "x is torch.float16 but the layer computes in torch.float32",
        ),
        ({"x": torch.ones(5, 8, device="meta")}, "x is on meta but the layer is on cpu; move"),
        ({"probs": None}, "probs is a NoneType; pass a tensor"),
        ({"probs": torch.ones(5, 1)}, "probs has shape (5, 1); pass one probability for each row"),
        ({"probs": torch.ones(5).long()}, "probs is torch.int64; pass floating-point"),
        ({"tokens_per_expert": [2.0, 3.0]}, "tokens_per_expert is torch.float32; pass integers"),
        ({"tokens_per_expert": None}, "tokens_per_expert=None is not valid; pass a tensor"),
        ({"tokens_per_expert": [1, 1, 3]}, "has shape (3,); pass one count for each local expert"),
        ({"tokens_per_expert": [6, -1]}, "tokens_per_expert[1] is -1; counts cannot be negative"),
        ({"tokens_per_expert": [2, 5]}, "sums to 7 but x has 5 rows; pass counts (not offsets)"),
    ],
)
def test_forward(arguments, message):
    right = {"x": torch.ones(5, 8), "tokens_per_expert": [2, 3], "probs": torch.ones(5)}
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        GroupedMLP(2, 8, 8)(**right | arguments)


def step(layer):
    layer(torch.ones(2, 8), [1, 1], torch.ones(2)).sum().backward()
    layer.backward_dw()


def test_a_functorch_transform_is_refused_in_torchs_own_words():
    layer = GroupedMLP(2, 8, 8)
    with pytest.raises(RuntimeError, match="must override the setup_context"):
        torch.func.grad(lambda x: layer(x, [1, 1], torch.ones(2)).sum())(torch.ones(2, 8))


def test_parameters_of_mixed_dtype():
    layer = GroupedMLP(2, 8, 8)
    layer.linear_fc2.half()
    with pytest.raises(TypeError, match=r"mix torch.float32 on cpu with torch.float16"):
        step(layer)


def test_parameter_replaced_by_one_of_another_shape():
    layer = GroupedMLP(2, 8, 8, layout="per_expert")
    layer.linear_fc2.weight1 = torch.nn.Parameter(torch.ones(8, 4))
    with pytest.raises(ValueError, match=re.escape("weight1 has shape (8, 4); it must be (8, 8)")):
        step(layer)


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("layout", ["stacked", "per_expert"])
@pytest.mark.parametrize("spoil", [lambda grad: grad[..., 1:], torch.Tensor.half])
def test_wrong_main_grad(spoil, layout, delay):
    layer = GroupedMLP(2, 8, 8, layout=layout, delay_wgrad=delay)
    give_main_grads(layer)
    *_, last = layer.parameters()
    wrong = last.main_grad = spoil(last.main_grad)
    with pytest.raises(ValueError, match=re.escape(f"{wrong.dtype} {tuple(wrong.shape)}")):
        step(layer)
    layer.discard_wgrads()
    assert not layer.linear_fc1.first_weight().main_grad.any()


@pytest.mark.parametrize("options", [{"activation": "gelu"}, {"ffn_hidden_size": 12}], ids=str)
def test_interleaving_needs_gating_and_whole_blocks(options):
    sizes = {"num_experts": 2, "hidden_size": 8, "ffn_hidden_size": 8}
    with pytest.raises(ValueError, match="glu_interleave_size=8 needs a gated activation and a"):
        GroupedMLP(**sizes | options, glu_interleave_size=8)
