"""The emulator's layouts against CuTe's, so that it cannot merely share the kernels' mistakes."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.emulator.build import HERE, run_compiler

PACKAGES = os.environ.get("MOE_PLUGIN_TEST_CUTE")


@pytest.mark.current
@pytest.mark.skipif(
    not PACKAGES, reason="MOE_PLUGIN_TEST_CUTE is unset; see docs/development/emulator.md"
)
def test_fragments_swizzle_and_descriptors_agree_with_cute(tmp_path):
    cute = Path(PACKAGES, "cutlass_library", "source", "include")
    cuda = Path(PACKAGES, "nvidia", "cu13", "include")
    includes = [f"-I{folder}" for folder in (HERE / "runtime", cute, cuda, cuda / "cccl")]
    program = tmp_path / "oracle"
    run_compiler("-std=c++20", *includes, "-o", str(program), str(HERE / "cute_oracle.cpp"))

    rows = [line.split(",") for line in subprocess.check_output([program], text=True).splitlines()]
    assert len(rows) == 17
    assert all(int(elements) >= 128 for _, elements, _ in rows)
    disagreeing = [name for name, _, mismatches in rows if int(mismatches)]
    assert disagreeing == ["wrong fragment", "wrong transposition", "wrong major"]
