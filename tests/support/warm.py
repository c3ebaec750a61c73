"""What the server that ranks are forked from imports, so that no rank has to."""

import contextlib
import gc
import importlib

from tests.support import te_source
from tests.support.interpreter import speed_up_interpreter

if setup := te_source.current_setup():  # before Megatron, which looks for it when imported
    te_source.load(setup)
for name in (
    *("moe_plugin.training.loop", "moe_plugin.training.plan.dry_run", "pydoc_data.topics"),
    *("torch._dynamo", "megatron.core.datasets.helpers", "pytest", "hypothesis"),
    *("moe_plugin.training.weights.export", "transformers.models.auto.modeling_auto"),
    *("megatron.core.dist_checkpointing.strategies.torch", "tests.support.cases"),
):
    with contextlib.suppress(ImportError):  # a rank that needs it will say why
        importlib.import_module(name)
speed_up_interpreter()
gc.freeze()  # or each rank's first collection copies the whole heap
