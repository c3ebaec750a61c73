"""Other people's training stacks, from their wheels, with no network."""

import importlib.machinery
import linecache
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "AXOLOTL_DO_NOT_TRACK": "1"}


def folder_of(stack):
    folder = Path(os.environ.get("MOE_PLUGIN_TEST_STACKS", "/nonexistent"), stack)
    if not folder.is_dir():
        pytest.skip(f"needs {stack} in MOE_PLUGIN_TEST_STACKS, as in scripts/sweep.sh")
    return str(folder)


class _StandIns:
    """For each absent package that a stack imports unconditionally, such as Ray or a logger."""

    def __init__(self, folder):
        self.folder = folder

    def find_spec(self, name, *_):
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        importer = next(frame for frame in frames if "importlib" not in frame.f_code.co_filename)
        file, parent = importer.f_code.co_filename, sys.modules.get(name.rpartition(".")[0])
        is_top_level = linecache.getline(file, importer.f_lineno).startswith(("from", "import"))
        is_required = "." not in name and file.startswith(self.folder) and is_top_level
        if is_required or isinstance(parent, mock.Mock):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[], __version__="99.0")

    def exec_module(self, module):
        pass


def use_stack(folder):
    """For the rest of a rank's life."""
    os.environ.update(OFFLINE)
    sys.path.append(folder)
    sys.meta_path.append(_StandIns(folder))


def save_chat_model(folder):
    """A tiny Qwen3-MoE with a tokenizer of words and a chat template."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    from tests.support.families import tiny_model

    vocabulary = ["_", "user", "assistant", "What", "is", "two", "and", "the", "?", "."]
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, "_"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} _ {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="_", pad_token="_", chat_template=template
    ).save_pretrained(folder)
    tiny_model("qwen3_moe", "eager").save_pretrained(folder)
