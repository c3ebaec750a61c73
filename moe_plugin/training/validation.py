"""The validation loss of some weights, with no training and no change to the run folder."""

import contextlib
import tempfile
from pathlib import Path

from torch import distributed

from moe_plugin.errors import SettingError
from moe_plugin.files import writing
from moe_plugin.training import checkpoint, provenance, ranks
from moe_plugin.training.config import Config
from moe_plugin.training.config.layout import global_batch_size
from moe_plugin.training.config.megatron_config import MegatronConfig
from moe_plugin.training.data.corpus import open_corpora
from moe_plugin.training.data.samples import ValidationSamples
from moe_plugin.training.model import build_model
from moe_plugin.training.step import validation_loss
from moe_plugin.training.weights.origin import Origin


def validate(config: Config, megatron: MegatronConfig, origin: Origin) -> float:
    """On the batches that a run of this config validates on."""
    training = config.training
    if not config.data.validation:
        raise SettingError(
            "--validate needs data.validation, a share of the documents such as 0.01, or files as "
            "in data.blend; set it."
        )
    batch_size = global_batch_size(megatron.transformer, training, distributed.get_world_size())
    sizes = training.eval_batches, batch_size, training.micro_batch_size
    with contextlib.ExitStack() as stack:
        # Megatron's indices must be where all nodes see them, and away from a live run's.
        folder = ranks.on_first(lambda: _scratch(Path(training.output_dir).expanduser(), stack))
        _, held_out = open_corpora(config.data, megatron.gpt.vocab_size, folder)
        assert held_out is not None
        ranks.on_first(lambda: provenance.common_tokenizer(held_out.tokenizer, origin, None))
        with checkpoint.held_by_all(origin.checkpoint):
            source = origin.open()
            ranks.seed_step(training.seed, 0)
            model = build_model(config, megatron)
            source.fill(model)
        return validation_loss(model, ValidationSamples(held_out, training.seed, folder, *sizes))


def _scratch(run: Path, stack: contextlib.ExitStack) -> Path:
    with writing(run):
        run.mkdir(parents=True, exist_ok=True)
        return Path(stack.enter_context(tempfile.TemporaryDirectory(".partial", "validate.", run)))
