"""Loading a config runs no code from it, and a file that cannot be one is refused."""

import pytest

from moe_plugin.errors import SettingError
from moe_plugin.training.config import load_config
from moe_plugin.training.config.megatron_config import build_megatron_config

pytestmark = pytest.mark.smoke


def load(folder, text):
    (path := folder / "config.yaml").write_text(text)
    return load_config(path)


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


UNREADABLE = {
    "size": ("#" * 2**20 + "\n", "is over 1 MiB"),
    "nesting": ("model: " + "[\n" * 500_000, "as YAML: maximum recursion depth"),
    "an alias of itself": ("model: &a {k: *a}", "as YAML"),
    "a circle": ("model:\n  a: ${model.b}\n  b: ${model.a}", "model.a: Recursive interpolation"),
    "an open reference": ("model:\n  k: ${model.a", "as YAML"),
    "a path with an open reference": ("training:\n  load: ${a", "as YAML"),
}


@pytest.mark.parametrize(("text", "message"), UNREADABLE.values(), ids=UNREADABLE)
def test_an_unreadable_file_is_refused(tmp_path, text, message):
    with pytest.raises(SettingError, match=message):
        load(tmp_path, text)


def test_a_blend_of_a_thousand_files(tmp_path):
    blend = [entry for shard in range(1000) for entry in ("0.5", f"corpus/shard-{shard}")]
    assert load(tmp_path, f"base: tiny\ndata: {{blend: {blend}}}").data.blend == blend
