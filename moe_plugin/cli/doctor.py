"""Report the versions, the devices, and which backends can run here and why not."""

import argparse
import json
import logging
import platform
from typing import Any

import torch

from moe_plugin.backends import BACKENDS, Needs, UnavailableError, load_backend, preference
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.gpu.limits import chip_of
from moe_plugin.backends.gpu.self_check import is_on as self_check_is_on
from moe_plugin.backends.interface import Problem
from moe_plugin.bench.model import Model, ModelChoice, read_model
from moe_plugin.bench.report import filled
from moe_plugin.cli.model import add_model_arguments, chosen_model
from moe_plugin.cli.train import prepare_for_megatron
from moe_plugin.errors import quoted
from moe_plugin.installed import current_device, versions
from moe_plugin.training.stack import find_stack, why_gpu_is_unusable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, tokens=False)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    logging.getLogger("moe_plugin.backends").setLevel(logging.ERROR)  # the table says it all
    device = current_device()
    if choice := chosen_model(options):
        model = _read(choice)
        problem, needs, implementation = model.problem(device), model.needs, model.transformer_impl
    else:
        problem = Problem(8, 2048, 768, Activation.named("swiglu"), torch.bfloat16, device)
        needs, implementation = Needs(), None
    implementation = implementation or ("local" if find_stack().no_te else "transformer_engine")
    self_check = self_check_is_on()
    verdicts = {name: _verdict(name, problem, needs) for name in BACKENDS}
    order, why = preference(problem)
    report = {
        "versions": versions(),
        "devices": _devices(),
        "trainer": find_stack().describe(implementation),
        "layer": _describe(problem, needs),
        "self_check": self_check,
        "backends": verdicts,
        "selected": next((name for name in order if verdicts[name]["auto"]), None),
        "why": f"It tries {', '.join(order)}: {why}",
    }
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return 0


def _read(choice: ModelChoice) -> Model:
    from moe_plugin.training.config import load_config

    if not choice.is_for_transformers:
        load_config(choice.name, choice.overrides)  # A typo shows before Megatron is imported.
        prepare_for_megatron()
    return read_model(choice)


def _verdict(name: str, problem: Problem, needs: Needs) -> dict[str, Any]:
    """Whether it runs if named, and whether `auto` would take it."""
    available = False
    try:
        _, remark = load_backend(name, problem, needs, named=True)
        available = True
        load_backend(name, problem, needs, named=False)
    except UnavailableError as reason:
        why = f"`auto` skips it: {reason}" if available else str(reason)
        return {"available": available, "auto": False, "reason": why}
    except Exception as error:  # a report is wanted most when something is broken
        return {"available": False, "auto": False, "reason": quoted(error)}
    return {"available": True, "auto": True, "reason": remark or "can run this layer"}


def _devices() -> list[str]:
    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        arch, sms = chip_of(torch.device("cuda", index))
        gpus.append(f"cuda:{index} {gpu.name}, {arch}, {sms} SMs, {gpu.total_memory >> 30} GiB")
    return gpus or [f"cpu ({platform.machine()})", *filter(None, [why_gpu_is_unusable()])]


def _describe(problem: Problem, needs: Needs) -> dict[str, Any]:
    activation = problem.activation
    return {
        "num_experts": problem.num_experts,
        "hidden_size": problem.hidden_size,
        "ffn_hidden_size": problem.ffn_hidden_size,
        "activation": activation.name,
        "clamp": activation.clamp,
        "linear_offset": activation.linear_offset,
        "softcaps": activation.gate_softcap and (activation.gate_softcap, activation.up_softcap),
        "bias": needs.bias,
        "delay_wgrad": needs.delay_wgrad,
        "deterministic": needs.deterministic,
        "dtype": str(problem.dtype).removeprefix("torch."),
        "fp8": problem.fp8 and problem.fp8.name,
        "glu_interleave_size": problem.interleave,
    }


def _as_text(report: dict[str, Any]) -> str:
    facts = [
        *((name, version or "none") for name, version in report["versions"].items()),
        *(("device", device) for device in report["devices"]),
        ("trainer", report["trainer"]),
        ("layer", ", ".join(f"{key}={value}" for key, value in report["layer"].items() if value)),
        ("self-check", "on" if report["self_check"] else "off (MOE_PLUGIN_SELF_CHECK=0)"),
    ]
    backends = [
        (f"{name:9}{'yes' if verdict['available'] else 'no'}", verdict["reason"])
        for name, verdict in report["backends"].items()
    ]
    tables = (facts, [("backend  available", "reason"), *backends])
    rows = ([filled(f"{label:20}{text}", 100, 20) for label, text in table] for table in tables)
    return "\n\n".join(
        [*map("\n".join, rows), f"`auto` takes {report['selected']}. {report['why']}."]
    )
