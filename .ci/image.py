"""Runs the Dockerfile's steps with no Docker, and checks that they replace nothing of the base.

The base is a new environment with this Python's torch and Triton, Transformer Engine's Python and
an old NumPy. torch and Triton are relabelled as a vendor's builds, which no index has.
Run it with Python 3.12, as the image has.
"""

import fnmatch
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
VENDOR_VERSIONS = {"torch": "2.11.0a0+vendor", "triton": "3.6.0+vendor"}
FROM_THE_INDEX = ("transformer-engine==2.16.0", "numpy==1.26.4")


def main() -> None:
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        image = Path(folder)
        os.environ.pop("PYTHONPATH", None)
        os.environ |= {"PATH": f"{image}/venv/bin:{os.environ['PATH']}", "PIP_QUIET": "2"}
        site = make_base(image / "venv")
        before = packages_in(site)
        check_a_plain_install_keeps_torch(image)
        (image / "vendor.txt").write_text("pydantic==1.10.0")  # as NVIDIA's images pin theirs
        os.environ["PIP_CONSTRAINT"] = str(image / "vendor.txt")
        workdir = run_dockerfile(image)
        after = packages_in(site)

        if replaced := [name for name in before if after.get(name) != before[name]]:
            sys.exit(f"The image replaces its base's {', '.join(replaced)}.")
        pins = runpy.run_path(str(ROOT / "docker" / "install_dependencies.py"))["pins"]()
        added = {f"{name}=={after[name][0]}" for name in after.keys() - {*before, "moe-plugin"}}
        if unpinned := sorted(added - {*pins.values()}):
            sys.exit("\n".join(["docker/constraints.txt lacks:", *unpinned]))

        shell("moe-plugin train tiny training.steps=2", workdir)
        print(f"The image keeps {len(before)} packages, adds {len(added)}, and trains.")


def check_a_plain_install_keeps_torch(image: Path) -> None:
    shell(f"python3 -m pip install --dry-run --report report.json {ROOT}", image)
    planned = json.loads((image / "report.json").read_text())["install"]
    if "torch" in [package["metadata"]["name"] for package in planned]:
        sys.exit(f"`pip install .` would replace torch {VENDOR_VERSIONS['torch']}.")


def make_base(folder: Path) -> Path:
    venv.create(folder, with_pip=True, symlinks=True)
    [site] = folder.glob("lib/python*/site-packages")
    for name in with_dependencies("torch"):
        borrow(name, site)
    shell(f"python3 -m pip install --no-deps {' '.join(FROM_THE_INDEX)}", folder)
    return site


def with_dependencies(name: str, extras: tuple[str, ...] = ()) -> set[str]:
    names = {canonicalize_name(name)}
    for needed in map(Requirement, metadata.requires(name) or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            names |= with_dependencies(needed.name, (*needed.extras,))
    return names


def borrow(name: str, site: Path) -> None:
    """By hard links, which take no time, and which pip can remove without harm to the original."""
    package, version = metadata.distribution(name), VENDOR_VERSIONS.get(name)
    for file in package.files or ():
        if not file.locate().exists():
            continue
        target = site / file
        target.parent.mkdir(parents=True, exist_ok=True)
        if version and file.match("*.dist-info/METADATA"):
            target.write_text(re.sub(r"(?m)^Version: .*", f"Version: {version}", file.read_text()))
        elif not target.exists():
            target.hardlink_to(file.locate())
    if version:
        info = site / f"{name}-{package.version}.dist-info"
        relabelled = info.rename(site / f"{name}-{version}.dist-info")
        record = (relabelled / "RECORD").read_text().replace(info.name, relabelled.name)
        (relabelled / "RECORD").unlink()
        (relabelled / "RECORD").write_text(record)


def packages_in(site: Path) -> dict[str, tuple[str, dict[str, int]]]:
    """Each one's version, and when its files were written: another package may overwrite them."""
    return {
        canonicalize_name(package.name): (
            package.version,
            {str(f): f.locate().stat().st_mtime_ns for f in package.files or () if f.hash},
        )
        for package in metadata.distributions(path=[str(site)])
    }


def run_dockerfile(image: Path) -> Path:
    """With `image` as the root. Returns the last working directory."""
    workdir, context = image, build_context()
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        match line.split(maxsplit=1):
            case ["WORKDIR", path]:
                workdir = image / path.lstrip("/")
                workdir.mkdir(parents=True)
            case ["ENV", settings]:
                os.environ.update(setting.split("=", 1) for setting in settings.split())
            case ["COPY", paths]:
                *sources, target = paths.split()
                for source in sources:
                    copy(context, Path(source), workdir / target)
            case ["RUN", command]:
                shell(command, workdir)
            case [word, *_] if word not in ("#", "ARG", "FROM", "CMD"):
                sys.exit(f"{__file__} cannot follow {word}.")
    return workdir


def build_context() -> list[Path]:
    """The files that .dockerignore lets through. The last rule to match one decides."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    rules = [line for line in lines if line and not line.startswith("#")]

    def is_sent(file: Path) -> bool:
        for rule in reversed(rules):
            if any(fnmatch.fnmatch(path, rule.lstrip("!")) for path in (file, *file.parents[:-1])):
                return rule.startswith("!")
        return True

    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    files = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    return list(filter(is_sent, map(Path, files)))


def copy(context: list[Path], source: Path, folder: Path) -> None:
    if not (files := [file for file in context if file.is_relative_to(source)]):
        sys.exit(f"COPY {source} finds nothing in the build context.")
    for file in files:
        target = folder / (file.name if file == source else file.relative_to(source))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        shutil.copy(ROOT / file, target, follow_symlinks=False)


def shell(command: str, folder: Path) -> None:
    print(f"+ {command}", flush=True)
    if subprocess.run(command, shell=True, cwd=folder).returncode:
        sys.exit(f"Failed: {command}")


if __name__ == "__main__":
    main()
