"""The cache of compiled kernels, as many ranks and unkind file systems use it."""

import os
import subprocess
import sys
import tempfile
from unittest import mock

import pytest

from moe_plugin.backends.cuda import compiler, kernel
from moe_plugin.backends.gpu import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations():
    with mock.patch.object(compiler, "_compile", wraps=compiler._compile) as spy:
        yield spy


def test_a_kernel_is_compiled_once_for_each_architecture(compilations):
    first, again, other = (compiler.compiled(kernel.PLAN, a) for a in ("sm_90", "sm_90", "sm_80"))
    assert compilations.call_count == 2
    assert first == again != other
    assert first.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "changed",
    [
        mock.patch.object(cache, "digest_of_sources", return_value="edited"),
        mock.patch.object(compiler, "nvrtc_version", return_value=(99, 0)),
    ],
    ids=["sources", "compiler"],
)
def test_an_upgrade_compiles_again(compilations, changed):
    compiler.compiled(kernel.PLAN, "sm_90")
    with changed:
        compiler.compiled(kernel.PLAN, "sm_90")
    assert compilations.call_count == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_replaced(compilations, folder, damage):
    wanted = compiler.compiled(kernel.PLAN, "sm_90").cubin
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.compiled(kernel.PLAN, "sm_90").cubin for _ in range(2)] == [wanted] * 2
    assert compilations.call_count == 2


def test_an_entry_under_another_name_is_not_used(folder):
    cache.write("one", b"content")
    (folder / "one").rename(folder / "two")
    assert cache.read("two") is None


def test_a_folder_that_cannot_be_written_costs_one_warning(folder, caplog):
    folder.write_text("a file in its place; permissions would not stop root")
    assert all(compiler.compiled(kernel.PLAN, "sm_90").cubin for _ in range(2))
    [warning] = caplog.messages
    assert str(folder) in warning
    assert "MOE_PLUGIN_CACHE" in warning


def test_a_full_disk_leaves_nothing_behind_and_old_entries_readable(folder):
    cache.write("old", b"content")
    with mock.patch("pathlib.Path.replace", side_effect=OSError(28, "No space left on device")):
        assert not cache.write("new", b"content")
    assert [entry.name for entry in folder.iterdir()] == ["old"]
    assert cache.read("old") == b"content"


STAMPEDE = """
import os
from moe_plugin.backends.gpu import cache

content = os.urandom(200_000)
for _ in range(200):
    if not os.fork():
        os._exit(not (cache.write("entry", content) and cache.read("entry") == content))
print(sum(os.wait()[1] != 0 for _ in range(200)))
"""


@pytest.mark.slow
def test_two_hundred_ranks_at_once(folder):
    assert subprocess.check_output([sys.executable, "-c", STAMPEDE], text=True) == "0\n"
    assert os.listdir(folder) == ["entry"]


def test_a_compiler_error_is_quoted_and_not_cached(folder):
    broken = kernel.PLAN._replace(source="#error no such thing\n")
    with pytest.raises(RuntimeError, match=r"(?s)could not compile plan for sm_90a.*no such thing"):
        compiler.compiled(broken, "sm_90")
    assert not folder.exists()


def test_tritons_cache_is_on_the_node_unless_the_user_chose_one(tmp_path, monkeypatch):
    import triton

    from moe_plugin.backends.triton.support import keep_cache_on_this_node

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", "chosen")
    keep_cache_on_this_node()
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("TRITON_CACHE_DIR")
    keep_cache_on_this_node()
    [folder] = tmp_path.iterdir()
    assert (triton.knobs.cache.dir, folder.stat().st_mode & 0o777) == (str(folder), 0o700)
