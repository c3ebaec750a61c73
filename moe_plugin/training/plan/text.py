"""A dry run's plan, as text."""

import textwrap

from moe_plugin.training.config import layout
from moe_plugin.training.config.saved_runs import lacks_data
from moe_plugin.training.plan.dry_run import Plan, Stage

_GPU_BYTES = 80 * 2**30  # an A100's or H100's


def describe(plan: Plan) -> str:
    facts = {"Parameters": _parameters(plan), "Layout": _layout(plan), "Batch": _batch(plan)}
    summary = "\n".join(f"{name:<12}" + f"\n{'':<12}".join(lines) for name, lines in facts.items())
    notes = (textwrap.fill(note, 90) for note in _notes(plan))
    return "\n\n".join([summary, _memory_table(plan.stages), *notes])


def _parameters(plan: Plan) -> list[str]:
    total, active, embedding = plan.parameters
    without = f" ({_rounded(active - embedding)} without the input embedding)" if embedding else ""
    return [f"{_rounded(total)} total ({total:,})", f"{_rounded(active)} active{without}"]


def _layout(plan: Plan) -> list[str]:
    model, ranks = plan.model, plan.ranks
    pipeline = f"pipeline {model.pipeline_model_parallel_size}"
    if chunks := model.virtual_pipeline_model_parallel_size:
        pipeline += f" (in {chunks} chunks)"
    is_fewest = ranks == layout.fewest_ranks(model)
    fewest = ", the minimum for these parallel sizes (--ranks plans for more)" if is_fewest else ""
    return [
        f"{ranks:,} rank{'s' * (ranks > 1)}{fewest}",
        f"dense:   {pipeline} x tensor {model.tensor_model_parallel_size} "
        f"x data {layout.replicas(model, ranks)}",
        f"experts: {pipeline} x tensor {model.expert_tensor_parallel_size} "
        f"x data {layout.expert_replicas(model, ranks)} "
        f"x expert {model.expert_model_parallel_size}, "
        f"with {model.num_moe_experts // model.expert_model_parallel_size} on each rank",
    ]


def _batch(plan: Plan) -> list[str]:
    training, length = plan.config.training, plan.config.data.sequence_length
    return [
        f"{plan.batch_size:,} samples of {length:,} tokens; each replica takes "
        f"{plan.micro_batches:,} x {training.micro_batch_size}",
        f"{_rounded(training.steps * plan.batch_size * length)} tokens in {training.steps:,} steps",
    ]


def _memory_table(stages: list[Stage]) -> str:
    titles = ("weights", "gradients", "optimizer", "FP8 cache", "activations", "total")
    rows = [["stage", "layers", "parameters", *titles]]
    for number, stage in enumerate(stages):
        cells = map(_in_bytes, (*stage.state, stage.activations, stage.total))
        rows.append([str(number), str(stage.layers), _rounded(stage.parameters), *cells])
    if not any(stage.state.fp8_cache for stage in stages):
        unused = rows[0].index("FP8 cache")
        rows = [row[:unused] + row[unused + 1 :] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    lines = ("".join(map(str.rjust, row, widths)) for row in rows)
    return "\n".join(["Memory per rank, estimated", *lines])


def _notes(plan: Plan) -> list[str]:
    estimate = (
        "Activations are those kept for backward, with a balanced router. Leave room for what is "
        "not counted: temporary tensors, communication buffers and fragmentation."
    )
    if scores := max(stage.attention_scores for stage in plan.stages):
        estimate += f" Without Transformer Engine, attention keeps {_in_bytes(scores)} more."
    notes = [estimate]
    fullest = max(plan.stages, key=lambda stage: stage.total)
    if fullest.total > _GPU_BYTES:
        notes.append(_too_large(fullest))
    if lacks_data(plan.config):
        notes.append("data.blend is not set, and the run will need it.")
    if plan.unchecked:
        notes.append(f"Left for the run's own machine to check: {', '.join(plan.unchecked)}.")
    return notes


def _too_large(stage: Stage) -> str:
    if stage.activations > sum(stage.state):
        remedy = (
            "Most of it is activations: lower training.micro_batch_size or data.sequence_length, "
            "or recompute them with model.recompute_granularity."
        )
    else:
        remedy = (
            "Split the model further with model.expert_model_parallel_size or "
            "model.pipeline_model_parallel_size. With ddp.use_distributed_optimizer, more ranks "
            "also shrink the optimizer's share."
        )
    size = _in_bytes(stage.total)
    return f"This layout needs {size} on a rank, and does not fit on 80 GB GPUs. {remedy}"


def _in_bytes(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _rounded(count: int) -> str:
    for unit, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return str(count)
