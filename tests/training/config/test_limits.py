"""Loading a config runs no code from it, and refuses quickly whatever is beyond its limits."""

import time

import pytest

from moe_plugin.errors import SettingError
from moe_plugin.training.config import load_config
from moe_plugin.training.config.megatron_config import build_megatron_config

pytestmark = pytest.mark.smoke


def load(folder, text):
    (path := folder / "config.yaml").write_text(text)
    return load_config(path)


def levels(first, later, count):
    """A section in which each key builds on the one before."""
    lines = [f"  k{n}: &k{n} {later.replace('PREVIOUS', f'k{n - 1}')}" for n in range(1, count + 1)]
    return "\n".join(["base: tiny", "model:", f"  k0: &k0 {first}", *lines])


@pytest.mark.parametrize(
    "setting",
    [
        "init_method: !!python/object/apply:planted.run []",
        "init_method: !!python/name:planted.run",
        "init_method: planted.run",
        "hidden_size: ${oc.coerce:planted.run,1}",
        r"hidden_size: ${oc.env:UNSET,\${oc.coerce:planted.run,1}}",
        "hidden_size: ${oc.decode:${oc.env:PLANTED}}",
        "hidden_size: ${oc.env:PLANTED}",
        "hidden_size: ${${model.config_logger_dir}:planted.run,1}\n  config_logger_dir: oc.coerce",
        "fp8_quantizer_factory: planted.run",
        "fp4_quantizer_factory: planted.run",
    ],
)
def test_a_config_cannot_import_a_module(tmp_path, monkeypatch, setting):
    (tmp_path / "planted.py").write_text("open(__file__ + '.ran', 'w').close()\nrun = int")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PLANTED", "${oc.coerce:planted.run,1}")
    with pytest.raises(SettingError):
        build_megatron_config(load(tmp_path, f"base: tiny\nmodel:\n  {setting}"))
    assert not (tmp_path / "planted.py.ran").exists()


BEYOND = {
    "size": ("#" * 2**20 + "\n", "is over 1 MiB"),
    "values": ("data: {blend: [" + "a," * 400_000 + "]}", "over 20,000 values"),
    "one value": ("training: {steps: " + "9" * 500_000 + "}", "over 2,000 characters"),
    "nesting": ("model: " + "[\n" * 500_000, "nested over 16 deep"),
    "nesting by alias": (levels("x", "[*PREVIOUS]", 100), "nested over 16 deep"),
    "aliases": (levels("x", "[" + "*PREVIOUS," * 9 + "]", 12), "over 20,000 values"),
    "merges": (levels("{a: 1}", "{<<: [" + "*PREVIOUS," * 99 + "]}", 6), "over 20,000 values"),
    "aliased text": (levels("x" * 2000, "[" + "*PREVIOUS," * 99 + "]", 2), "1 MiB of text"),
    "an alias of itself": ("model: &a {k: *a}", "recursive aliases"),
    "references": (levels("x", "${model.PREVIOUS}" * 99, 7), "1 MiB of text"),
    "referred lists": (levels("x", "[" + "'${model.PREVIOUS}'," * 99 + "]", 7), "20,000 values"),
    "a chain of references": (levels("x", "${model.PREVIOUS}", 9), "through over 8 keys"),
    "a circle": (levels("${model.k1}", "${model.k0}", 1), "model.k0 -> model.k1 -> model.k0"),
    "nested references": ("model:\n  k: " + "${" * 600 + "}" * 600, "not a known reference"),
}


@pytest.mark.parametrize(("text", "message"), BEYOND.values(), ids=BEYOND)
def test_beyond_a_limit(tmp_path, text, message):
    started = time.process_time()
    with pytest.raises(SettingError, match=message):
        load(tmp_path, text)
    assert time.process_time() - started < 5


def test_within_the_limits(tmp_path):
    assert load(tmp_path, levels("x", "${model.PREVIOUS}", 8)).model["k8"] == "x"
    assert load(tmp_path, levels("x", "[*PREVIOUS, *PREVIOUS]", 2)).model["k2"] == [["x"] * 2] * 2
    blend = [entry for shard in range(1000) for entry in ("0.5", f"corpus/shard-{shard}")]
    assert load(tmp_path, f"base: tiny\ndata: {{blend: {blend}}}").data.blend == blend


def test_an_override_has_the_same_limits():
    with pytest.raises(SettingError, match="nested over 16 deep"):
        load_config("tiny", ["data.blend=" + "[" * 500])
    with pytest.raises(SettingError, match="not a known reference"):
        load_config("tiny", ["training.steps=${oc.coerce:int,1}"])


def test_a_chain_of_bases(tmp_path):
    for number in range(9):
        (tmp_path / f"{number}.yaml").write_text(
            f"base: {f'{number - 1}.yaml' if number else 'tiny'}"
        )
    assert load_config(tmp_path / "7.yaml") == load_config("tiny")
    with pytest.raises(SettingError, match="through over 8 files"):
        load_config(tmp_path / "8.yaml")
