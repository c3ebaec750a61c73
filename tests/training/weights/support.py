"""Runs that start from weights, and their exports."""

import contextlib
import io
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from moe_plugin.cli import main
from tests.support.families import tiny_model
from tests.support.ranks import on_ranks
from tests.support.training import read_metrics, refusal_here, train_here

CONFIG = Path(__file__).with_name("no_model.yaml")


def publish(folder, family="qwen3_moe", shard="60KB", **changes):
    (model := tiny_model(family, **changes)).save_pretrained(folder, max_shard_size=shard)
    return model


def save_tokenizer(folder, words="_.abcd", **options):
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "_"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=".", **options
    )
    tokenizer.save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2))


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def tensors_in(folder):
    return {k: v for path in Path(folder).glob("*.safetensors") for k, v in load_file(path).items()}


def assert_same_bits(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


def start_here(run, source, *overrides, **options):
    """Returns this rank's batches, step by step."""
    from moe_plugin.training import loop

    seen, update = [], loop.update
    loop.update = lambda *arguments: seen.append(arguments[2]) or update(*arguments)
    train_here(run, f"training.init_from={source}", *overrides, **{"config": CONFIG} | options)
    return [[{k: v.tolist() for k, v in batch.items()} for batch in step] for step in seen]


def start(ranks, run, source, *overrides, train=start_here):
    """Returns each step's loss and gradient norm, its tokens and its labels."""
    seen = on_ranks(ranks, train, run, source, *overrides)
    return [
        (
            line,
            *(
                torch.tensor([row for rank in steps for batch in rank for row in batch[key]])
                for key in ("tokens", "labels")
            ),
        )
        for line, *steps in zip(read_metrics(run)[-len(seen[0]) :], *seen, strict=False)
    ]


def refusal(run, source, *overrides, config=CONFIG, ranks=1):
    arguments = run, f"training.init_from={source}", *overrides
    return on_ranks(ranks, refusal_here, *arguments, config=config)[0]


def command_here(*arguments):
    torch.distributed.destroy_process_group()
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        return main([*map(str, arguments)]), said.getvalue()


def command(*arguments):
    """Its status and its output, in a process with no ranks."""
    return on_ranks(1, command_here, *arguments, cpu_mode=False)[0]


def export(run, output, *flags):
    status, said = command("export", run, "--output", output, *flags)
    assert status == 0, said
    return output
