"""What a compiler made of a kernel."""

import re
from dataclasses import dataclass

# NVIDIA's mnemonics are in upper case, AMD's in lower.
_NOTABLE_INSTRUCTIONS = re.compile(
    r"\b(HGMMA|HMMA|UTCHMMA|QGMMA|UTCQMMA|v_mfma(?=_)|UTMALDG|UTMASTG|UTMAREDG|LDGSTS)"
)


@dataclass(frozen=True)
class KernelReport:
    name: str
    arch: str
    registers: int
    spill_bytes: int  # per thread
    shared_bytes: int
    shared_limit: int
    instructions: dict[str, int]  # matrix and asynchronous-copy instructions, by mnemonic
    warnings: list[str]  # from the assembler, such as a serialised wgmma


def notable_instructions(machine_code: str) -> dict[str, int]:
    found = _NOTABLE_INSTRUCTIONS.findall(machine_code)
    return {mnemonic: found.count(mnemonic) for mnemonic in sorted(set(found))}


def read_ptxas_log(log: str) -> tuple[int, int, list[str]]:
    """Registers, spilled bytes and warnings."""
    registers = int(re.findall(r"Used (\d+) registers", log)[0])
    spill_bytes = int(re.findall(r"(\d+) bytes spill stores", log)[0])
    # The C75 notes say that `wgmma` is serialised or waited for, or that `setmaxnreg` is ignored.
    return registers, spill_bytes, re.findall(r".*(?:warning|Performance Loss|C75\d\d).*", log)
