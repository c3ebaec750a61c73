"""The fused gather must issue a step's copies faster than the tensor cores multiply them.

The cycles are counted in the machine code, as the stalls that the assembler writes into each
instruction. They leave out waits for memory, and for other warps.
"""

import re

import pytest
import torch

from moe_plugin.backends.activation import Activation
from moe_plugin.backends.cuda import compiler
from moe_plugin.backends.cuda.kernel import kernels_of_a_step
from moe_plugin.backends.cuda.tiles import BOX, TILE_M, built_in_tiles
from scripts.kernel_report.cuda_kernels import disassembled
from scripts.kernel_report.report import read_ptxas_log
from tests.support import exhaustive
from tests.support.cuda_12 import for_each_cuda_12, under_cuda_12

TILES = built_in_tiles("sm_90", Activation.named("swiglu"))
PRODUCTS_A_CYCLE = 2048  # of one SM's tensor cores, in 16 bits
ELEMENTS_A_COPY = 64 * 8  # two warps, and 16 bytes for each thread
LABEL_OR_INSTRUCTION = re.compile(
    r"^(\.L\w+):|/\*\w{4,}\*/\s+(.*?);\s*/\* 0x\w+ \*/\s*/\* (0x\w+) \*/", re.MULTILINE
)


def step_loop(machine_code):
    """The instructions and stalls of the innermost loop around the copies' arrival."""
    code, labels = [], {}
    for label, text, second_word in LABEL_OR_INSTRUCTION.findall(machine_code):
        if label:
            labels[label] = len(code)
        else:
            code.append((text, int(second_word, 16) >> 41 & 15))
    [arrival] = [i for i, (text, _) in enumerate(code) if "ARRIVES.LDGSTSBAR" in text]
    for end in range(arrival, len(code)):
        branch = re.search(r"BRA .*`\((\S+)\)", code[end][0])
        if branch and labels[branch[1]] <= arrival:
            return code[labels[branch[1]] : end + 1]
    raise AssertionError("the arrival is in no loop")


def counted(lora=False):
    types = (torch.bfloat16, torch.float32, torch.float32)
    found = {}
    for kernel in kernels_of_a_step(TILES, Activation.named("swiglu"), *types, True, True, lora):
        # The narrow GEMMs wait for memory, and leave the tensor cores idle for most of a step.
        if re.search("Gather::(LEFT|RIGHT)", kernel.source) and "narrow" not in kernel.name:
            cubin, log = compiler.compiled(kernel, "sm_90")
            loop = step_loop(disassembled(cubin, "-hex"))
            _, spill_bytes, warnings = read_ptxas_log(log)
            found[kernel.name.removesuffix("_lora")] = {
                "cycles": sum(stall for _, stall in loop),
                "copies": sum("LDGSTS." in text for text, _ in loop),
                "faults": [spill_bytes, *re.findall(r"[1-9]\d* bytes stack frame", log), *warnings],
            }
    return found


def assert_it_keeps_up(found):
    assert found.keys() == {"fc1_forward", "fc2_dgrad", "fc2_wgrad", "fc1_wgrad"}
    for name, counts in found.items():
        n = getattr(TILES, name).n
        gathered = (n if name == "fc1_wgrad" else TILE_M) * BOX
        # Every copy of a step is there, so no inner loop runs more often than it was counted.
        assert counts["copies"] == gathered // ELEMENTS_A_COPY, found
        assert counts["copies"] < counts["cycles"] < 0.6 * TILE_M * n * BOX / PRODUCTS_A_CYCLE, (
            found
        )
        assert counts["faults"] == [0], found


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, exhaustive(True)])
def test_the_gather_keeps_up(lora):
    assert_it_keeps_up(counted(lora))


@for_each_cuda_12
def test_it_keeps_up_under_cuda_12(version):
    assert_it_keeps_up(under_cuda_12(version, counted))
