"""`moe-plugin kernels`, which fills the cache."""

from unittest import mock

import torch

from moe_plugin.backends.cuda import compiler, kernel
from moe_plugin.cli import kernels, main

COMMAND = ["kernels", "--backend", "cuda", "--arch", "sm_90", "--all"]


def test_a_later_job_finds_the_kernels_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_CACHE", str(tmp_path))
    assert kernel.PLAN in kernel.kernels_of_any_model("sm_90", torch.bfloat16)
    monkeypatch.setattr(kernels, "kernels_of_any_model", lambda *_: [kernel.PLAN])  # the quickest
    assert main(COMMAND) == 0
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError("not cached")):
        assert compiler.compiled(kernel.PLAN, "sm_90").cubin


def test_a_cache_that_cannot_be_written_is_refused(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOE_PLUGIN_CACHE", str(tmp_path / "file"))
    assert main(COMMAND) == 2
    assert "set MOE_PLUGIN_CACHE elsewhere" in capsys.readouterr().err
