"""`moe-plugin compare` beside `TEGroupedMLP`."""

from unittest import mock

import pytest

from moe_plugin.bench.contestants import optional, stock
from tests.cli.test_compare import compare, rows_of
from tests.support import te_source
from tests.support.ranks import on_ranks

SIZES = "model.hidden_size=128 model.moe_ffn_hidden_size=128 model.num_moe_experts=2"


def beside_te(path, *options):
    from megatron.core.transformer.moe.experts import TEGroupedMLP

    te_source.run_tes_own_layers()
    build = mock.patch("torch.cuda.is_available", mock.Mock(return_value=True))(
        TEGroupedMLP.__init__
    )
    model = ["tiny", *SIZES.split(), "model.add_bias_linear=false", "model.bf16=true"]
    configure = stock.megatron_config

    def without_tes_permutation(*arguments):  # which takes minutes to interpret
        config = configure(*arguments)
        config.moe_permute_fusion = False
        return config

    with (
        mock.patch.object(stock, "megatron_config", without_tes_permutation),
        # These two would ask for a GPU.
        mock.patch.object(TEGroupedMLP, "__init__", build),
        mock.patch.dict(optional._GPU_PACKAGES, clear=True),
    ):
        return compare(*model, "--tokens", 64, "--output", path, *options)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "name", "least", "most"),
    [([], "TEGroupedMLP", 0.001, 0.01), (["--fp8", "blockwise"], "TEGroupedMLP, FP8", 0.03, 0.1)],
)
def test_te_takes_part_in_the_same_precision(tmp_path, options, name, least, most):
    [(status, text)] = on_ranks(1, beside_te, path := tmp_path / "results.json", *options)
    assert (status, "failed" in text) == (0, False), text
    errors = rows_of(path)["Megatron", name]["errors"]
    assert [least < error < most for error in errors.values()] == [True] * 5, text
