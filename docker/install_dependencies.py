"""Adds to a base image what the plugin and its tests need, and keeps the image's own packages.

A vendor's torch, Triton and Transformer Engine are built for one another, under versions that no
index has, and pip may "repair" them with public builds. They are pinned here to the installed
versions, so that a conflict fails the build instead.
"""

import configparser
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).parent
EXTRAS = ("cuda", "test")  # With the second, scripts/gpu_check.sh runs in the container.
KEPT = ("torch", "triton", "transformer-engine", "numpy")  # torch depends on NumPy's ABI.


def main() -> None:
    requirements = {name_of(requirement): requirement for requirement in declared_requirements()}
    torch, megatron = requirements.pop("torch"), requirements.pop("megatron-core")
    nvrtc = requirements.pop("nvidia-cuda-nvrtc")
    if not pip_install("--dry-run", "--no-index", "--no-deps", torch):
        sys.exit(f"error: the plugin needs {torch}; choose a BASE_IMAGE that has it.")

    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*constraints(), sep="\n", file=file, flush=True)
        for arguments in (["--no-deps", megatron], requirements.values()):
            if not pip_install("--constraint", file.name, *arguments):
                sys.exit(1)
        # The wheel would be loaded ahead of the base's own NVRTC, by torch and TE too.
        if not has_nvrtc() and not pip_install("--constraint", file.name, nvrtc):
            sys.exit(1)


def declared_requirements() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(HERE.parent / "setup.cfg")
    extras = setup["options.extras_require"]
    lists = setup["options"]["install_requires"], *(extras[name] for name in EXTRAS)
    return [line for text in lists for line in text.splitlines() if line]


def constraints() -> list[str]:
    """Pins for what the image lacks. What it has, pip upgrades only if it is too old."""
    present = {name_of(package.name) for package in metadata.distributions() if package.name}
    kept = [f"{name}=={metadata.version(name)}" for name in KEPT if name in present]
    return [*kept, *(pin for name, pin in pins().items() if name not in present)]


def pins() -> dict[str, str]:
    lines = (HERE / "constraints.txt").read_text().splitlines()
    return {name_of(line): line for line in lines if line and not line.startswith("#")}


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def has_nvrtc() -> bool:
    probe = "from cuda.bindings import nvrtc; nvrtc.nvrtcVersion()"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pip_install(*arguments: str) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", *arguments]
    return subprocess.run(command).returncode == 0


if __name__ == "__main__":
    main()
