"""Runs each part of a check in a process of its own, so that a crash or a hang hides no other."""

import json
import os
import re
import subprocess
import tarfile
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

Need = Callable[[], str | None]  # It returns what is lacking, if anything is.

_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
_TEST_COUNT = re.compile(r"\d+ (?:passed|failed|skipped|errors?)")
_AFTER_A_TIMEOUT = (
    "A part that timed out may only have been compiling. Run it again with --time-limit 600."
)


@dataclass(frozen=True)
class Part:
    """In its commands, `{json}` is the part's result file and `{scratch}` an empty folder."""

    name: str
    seconds: int
    command: Sequence[str]
    rehearsal: Sequence[str]  # a few seconds' worth of the same, for a CPU
    needs: Sequence[Need] = ()
    gpu_needs: Sequence[Need] = ()  # which a rehearsal does without
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    summary_lines: int = 25  # from the end of its log


@dataclass(frozen=True)
class Check:
    out: Path  # absolute
    gpu: str | None  # its name, or None for a rehearsal
    time_limit: int | None = None  # in place of each part's own

    @property
    def device(self) -> str:
        return self.gpu or "none (a rehearsal on the CPU)"

    def run(self, parts: Iterable[Part]) -> bool:
        """Whether no part failed."""
        (self.out / "summary.txt").write_text("")
        self._report(f"GPU: {self.device}")
        verdicts = {self._try(part) for part in parts}
        if "TIMED OUT" in verdicts:
            self._report(_AFTER_A_TIMEOUT)
        return not verdicts & {"FAILED", "TIMED OUT"}

    def _try(self, part: Part) -> str:
        log, result = (self.out / f"{part.name}.{suffix}" for suffix in ("log", "json"))
        for stale in (log, result):
            stale.unlink(missing_ok=True)
        needs = (*part.needs, *(part.gpu_needs if self.gpu else ()))
        if lack := next(filter(None, (need() for need in needs)), None):
            self._report(f"{part.name:20} skipped: {lack}")
            return "skipped"

        limit, started = self.time_limit or part.seconds, time.monotonic()
        status = self._execute(part, limit, log, result)
        seconds = int(time.monotonic() - started)
        tail = log.read_text(errors="replace").splitlines()[-part.summary_lines :]
        last_line = "".join(tail[-1:])
        if status:
            verdict = "TIMED OUT" if seconds >= limit else "FAILED"
        else:  # pytest exits with 0 even if it skipped every test.
            verdict = "ALL SKIPPED" if re.match(r"=+ \d+ skipped", last_line) else "passed"

        if not result.exists():  # A benchmark or a comparison writes its own.
            tests = ", ".join(_TEST_COUNT.findall(last_line))
            facts = {"part": part.name, "device": self.device, "verdict": verdict, "tests": tests}
            result.write_text(json.dumps(facts | {"seconds": seconds}) + "\n")
        excerpt = (textwrap.indent(line, "    ") for line in tail)
        self._report("\n".join([f"{part.name:20} {verdict} in {seconds} s", *excerpt]))
        return verdict

    def _execute(self, part: Part, limit: int, log: Path, result: Path) -> int:
        environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        environment |= {"PYTHONUNBUFFERED": "1", **part.environment}
        with tempfile.TemporaryDirectory() as scratch, log.open("wb") as output:
            words = part.command if self.gpu else part.rehearsal
            command = [
                w.replace("{json}", str(result)).replace("{scratch}", scratch) for w in words
            ]
            # `timeout` ends the part's whole process group, even if this process is gone by then.
            process = subprocess.Popen(
                ["timeout", "--kill-after=2", str(limit), *command],
                cwd=part.folder,
                env=environment if self.gpu else environment | _ON_THE_CPU,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            try:
                return process.wait()
            finally:
                process.terminate()  # Ctrl-C does not reach that group.

    def _report(self, text: str) -> None:
        """The archive is kept up to date, because a job may be cut off at any time."""
        print(text, flush=True)
        with (self.out / "summary.txt").open("a") as summary:
            print(text, file=summary)
        with tarfile.open(self.out / "all.tar.gz", "w:gz") as archive:
            for pattern in ("summary.txt", "*.json", "*.log"):
                for file in sorted(self.out.glob(pattern)):
                    archive.add(file, file.name)
