"""The class that `with_fused_experts` puts in the place of an MoE layer's."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import ModuleSpec, build_module
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer

from moe_plugin.errors import SettingError
from moe_plugin.megatron import with_fused_experts
from moe_plugin.megatron.dispatchers import UnsortedDispatcher
from moe_plugin.megatron.experts import FusedExperts
from moe_plugin.megatron.moe_layer import class_and_submodules
from tests.support.moe_layer import moe_layer
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.smoke


class DoublingLayer(MoELayer):
    def __init__(self, config, *args, **kwargs):
        super().__init__(config, *args, **kwargs)
        self.factor = 2

    def postprocess(self, *args):
        return self.factor * super().postprocess(*args)


class LayerThatCallsItsExperts(MoELayer):
    def routed_experts_compute(self, tokens, probs):
        rows, _ = self.experts(*self.token_dispatcher.dispatch_postprocess(tokens, probs))
        return self.token_dispatcher.combine_preprocess(rows), None


class OtherExperts(SequentialMLP):
    pass


class OtherLinear(ColumnParallelLinear):
    pass


def spec_with(layer=MoELayer, experts=SequentialMLP, linear_fc1=ColumnParallelLinear):
    spec = get_gpt_layer_local_spec(num_experts=4)
    _, submodules = class_and_submodules(spec.submodules.mlp)
    linears = dataclasses.replace(
        class_and_submodules(submodules.experts)[1], linear_fc1=linear_fc1
    )
    submodules.experts = ModuleSpec(experts, submodules=linears)
    spec.submodules.mlp = ModuleSpec(layer, submodules=submodules)
    return spec


def build_each_kind():
    with moe_layer() as plain:

        def build(spec, **arguments):
            return build_module(with_fused_experts(spec), config=plain.config, **arguments).mlp

        tokens = torch.randn(6, 1, 16)
        for family, factor, routes in (
            (DoublingLayer, 2, True),
            (LayerThatCallsItsExperts, 1, False),
        ):
            layer = build(spec_with(family))
            assert isinstance(layer, family)
            assert isinstance(layer.experts, FusedExperts)
            assert isinstance(layer.token_dispatcher, UnsortedDispatcher) == routes
            layer.load_state_dict(plain.state_dict())
            torch.testing.assert_close(layer(tokens)[0], factor * plain(tokens)[0])

        with pytest.raises(SettingError, match=r"its experts are .*\.OtherExperts, which"):
            build(spec_with(experts=OtherExperts))
        with pytest.raises(SettingError, match=r"linear_fc1 of its experts is .*\.OtherLinear"):
            build(spec_with(linear_fc1=OtherLinear))

        groups = ProcessGroupCollection.use_mpu_process_groups()
        assert build(spec_with(), pg_collection=groups).experts.groups is groups

        with mock.patch("moe_plugin.megatron.dispatchers.megatron_is_newer_than_tested"):
            assert not isinstance(build(spec_with()).token_dispatcher, UnsortedDispatcher)
        assert not torch.nn.modules.module._global_module_registration_hooks


def test_a_familys_layer_keeps_its_methods_and_other_experts_are_refused():
    on_ranks(1, build_each_kind)


def make_layer(**arguments):
    return MoELayer(**arguments)


def test_a_layer_that_a_function_builds_is_refused_by_name():
    spec = spec_with()
    spec.submodules.mlp = functools.partial(make_layer, submodules=spec.submodules.mlp.submodules)
    with pytest.raises(SettingError, match=r"it is built by .*\.make_layer"):
        with_fused_experts(spec)
