import gc
import os
import shutil
import sys
from itertools import filterfalse
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.corpora import write_corpus
from tests.support.mishaps import endings
from tests.support.ranks import on_ranks
from tests.support.training import read_metrics, refusal_here, saved_names, train


def first_tokens(folder, blend, first, count, validation=None):
    """The first token of each sample that this rank gets, and of each that it validates on."""
    from megatron.core import parallel_state

    from moe_plugin.training.config.sections import DataSection
    from moe_plugin.training.data.corpus import open_corpora
    from moe_plugin.training.data.samples import Samples, ValidationSamples

    parallel_state.initialize_model_parallel()
    corpus, held_out = open_corpora(DataSection(4, blend, validation), 1000, folder)
    batches = Samples(corpus, seed=0, folder=folder).micro_batches(first, count, size=1)
    assert all(torch.equal(b["tokens"][:, 1:], b["labels"][:, :-1]) for b in batches)
    tokens = [int(batch["tokens"][0, 0]) for batch in batches]
    if not held_out:
        return tokens
    steps = ValidationSamples(held_out, 0, folder, batches=100, count=2, size=1)
    return tokens, [int(batch["tokens"][0, 0]) for batches in steps for batch in batches]


@pytest.fixture
def corpora(tmp_path):
    """Two files of one document each, with 20 samples whose tokens count up from 0 and 500."""
    return [
        write_corpus(tmp_path / f"from {start}.v1", [range(start, start + 81)], dtype)
        for start, dtype in ((0, np.int32), (500, np.uint16))
    ]


def test_each_epoch_has_every_sample_once_in_a_new_order_however_it_is_reached(tmp_path, corpora):
    [tokens] = on_ranks(1, first_tokens, tmp_path, corpora[0], 0, 40)
    assert sorted(tokens[:20]) == sorted(tokens[20:]) == list(range(0, 80, 4))
    assert tokens[:20] != tokens[20:]
    assert on_ranks(2, first_tokens, tmp_path, corpora[0], 16, 10) == [
        tokens[16:26:2],
        tokens[17:26:2],
    ]


def test_the_order_is_that_of_earlier_releases(tmp_path, corpora):
    """Or a run that resumes after an upgrade would repeat some samples and skip others."""
    [alone] = on_ranks(1, first_tokens, tmp_path, corpora[0], 16, 8)
    [blended] = on_ranks(1, first_tokens, tmp_path, corpora, 36, 8)
    assert alone == [56, 68, 72, 48, 36, 28, 64, 4]
    assert blended == [72, 572, 48, 548, 36, 536, 28, 528]


def test_blends(tmp_path, corpora):
    low, high = corpora
    [tokens] = on_ranks(1, first_tokens, tmp_path, [3, low, 1, f"{high}.bin", 0, "unused"], 0, 80)
    assert sum(token < 500 for token in tokens) == 60
    [tokens] = on_ranks(1, first_tokens, tmp_path, corpora, 0, 40)
    assert sorted(tokens) == [*range(0, 80, 4), *range(500, 580, 4)]


def test_a_blend_of_many_small_files_in_one_string(tmp_path):
    small = [write_corpus(tmp_path / f"small{i}", [range(5)]) for i in range(10)]
    large = write_corpus(tmp_path / "large", [range(500, 585)])
    blend = " ".join([f"0.64 {large}", *(f"0.036 {prefix}" for prefix in small)])
    [tokens] = on_ranks(1, first_tokens, tmp_path, blend, 0, 31)
    assert sum(token >= 500 for token in tokens) in (19, 20, 21)


def test_held_out_documents_are_never_trained_on(tmp_path):
    prefix = write_corpus(tmp_path / "ten", [[document] * 12 for document in range(10)])
    [(trained, held_out)] = on_ranks(1, first_tokens, tmp_path, prefix, 0, 100, validation=0.2)
    assert set(trained) == set(range(8))
    assert (set(held_out), len(held_out)) == ({8, 9}, 4)


def test_a_share_of_less_than_one_sample_holds_out_the_fewest_documents_that_fill_one(tmp_path):
    documents = [*([document] * 12 for document in range(9)), [9] * 3, [10]]
    prefix = write_corpus(tmp_path / "eleven", documents)
    [(trained, held_out)] = on_ranks(1, first_tokens, tmp_path, prefix, 0, 50, validation=0.01)
    assert set(trained) == set(range(8))
    assert 8 in held_out
    assert set(held_out) <= {8, 9, 10}


def test_a_file_too_small_to_hold_any_out_is_only_trained_on(tmp_path, corpora):
    ten = write_corpus(tmp_path / "ten", [[document] * 12 for document in range(10)])
    blend = [1, corpora[1], 1, ten]
    [(trained, held_out)] = on_ranks(1, first_tokens, tmp_path, blend, 0, 20, validation=0.2)
    assert sum(token >= 500 for token in trained) == 10
    assert set(held_out) == {8, 9}


def held_out_samples(folder):
    from moe_plugin.training.config.sections import DataSection
    from moe_plugin.training.data.corpus import open_corpora

    return open_corpora(DataSection(8192, None, 0.01), 256, folder)[1].samples


def test_the_sample_text_can_validate_a_recipe(tmp_path):
    assert on_ranks(1, held_out_samples, tmp_path)[0] >= 1


def test_a_file_that_is_prepared_again_is_indexed_again(tmp_path, corpora):
    on_ranks(1, first_tokens, tmp_path, corpora[0], 0, 1)
    write_corpus(corpora[0], [range(161)])
    [tokens] = on_ranks(1, first_tokens, tmp_path, corpora[0], 0, 40)
    assert sorted(tokens) == list(range(0, 160, 4))


def refusals(folder, sections):
    from moe_plugin.errors import SettingError
    from moe_plugin.training.config.sections import DataSection
    from moe_plugin.training.data.corpus import open_corpora

    def refusal(section):
        with pytest.raises(SettingError) as caught:
            open_corpora(DataSection(16, *section), 256, folder)
        return str(caught.value)

    sys.unraisablehook = (tracebacks := []).append  # those of destructors
    messages = list(map(refusal, sections))
    gc.collect()
    assert not tracebacks
    return messages


def test_bad_data_is_refused_on_every_rank(tmp_path):
    good = write_corpus(tmp_path / "good", [range(100), range(100)])
    one = write_corpus(tmp_path / "one", [range(100)])

    def spoilt(suffix, change):
        prefix = write_corpus(tmp_path / f"bad{len(os.listdir(tmp_path))}", [range(100)] * 3)
        path = Path(f"{prefix}.{suffix}")
        path.write_bytes(change(path.read_bytes()))
        return prefix

    def word(at, value):
        return lambda data: data[:at] + np.int32(value).tobytes() + data[at + 4 :]

    faults = {
        str(tmp_path / "missing"): ".bin, which does not exist",
        spoilt("bin", lambda data: data[:-4]): ".bin has 1196 bytes, but its .idx describes 1200",
        spoilt("bin", lambda data: data * 2): ".bin has 2400 bytes",
        spoilt("bin", lambda _: b""): ".bin has 0 bytes",
        spoilt("bin", word(600, 256)): ".bin holds the token id 256, but model.vocab_size=256",
        spoilt("bin", word(600, -7)): ".bin holds the token id -7",
        spoilt("idx", lambda data: data[:50]): ".idx is cut short",
        spoilt("idx", lambda data: data[:12]): ".idx is cut short",
        spoilt("idx", lambda _: b'{"text": "no index"}'): ".idx is cut short, or is no Megatron",
        spoilt("idx", word(54, 404)): ".idx disagree",
        write_corpus(tmp_path / "floats", [range(100)], np.float32): ".idx describes float32",
        write_corpus(tmp_path / "short", [range(16)]): ".bin has 16 tokens",
        write_corpus(tmp_path / "empty", []): ".bin has 0 tokens",
    }
    # The second file of a blend falls to the second rank.
    cases = [(([good, prefix],), prefix + fault) for prefix, fault in faults.items()]
    cases += [
        (([1, good, good, good],), "either all or none of them after a weight"),
        (([good, good, 1, good],), "either all or none of them after a weight"),
        (([1, good, -1, good],), "data.blend has the weights [1.0, -1.0]"),
        (("",), "data.blend is empty"),
        ((good, "missing"), "data.validation needs missing.bin"),
        ((good, 5.0), "data.validation=5.0 is not valid"),
        ((one, 0.01), f"what data.validation leaves of the 1 documents in {one}.bin has 0"),
    ]
    first, second = on_ranks(2, refusals, tmp_path, [section for section, _ in cases])
    assert first == second
    for message, (_, wanted) in zip(first, cases, strict=True):
        assert wanted in message


def refusals_before_the_model(folder):
    from moe_plugin.training import loop

    del loop.build_model
    return [
        refusal_here(folder, key) for key in ("model.vocab_size=64", "training.eval_interval=5")
    ]


def test_data_is_checked_before_the_model_is_built(tmp_path):
    [[token, validation]] = on_ranks(1, refusals_before_the_model, tmp_path)
    assert "python_docs.bin holds the token id" in token
    assert "training.eval_interval=5 needs data.validation" in validation


def with_a_bad_token(prefix, place):
    """A file too large to be checked in full, which takes no disk space."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    builder.sequence_lengths, builder.document_indices = [64_000_000], [0, 1]
    builder.data_file.truncate(4 * 64_000_000)
    builder.data_file.seek(4 * place)
    builder.data_file.write(np.int32(999).tobytes())
    builder.finalize(f"{prefix}.idx")
    return f"data.blend={prefix}"


@pytest.mark.slow
def test_a_bad_token_deep_in_a_large_file_stops_every_rank_with_its_work_saved(tmp_path):
    def is_checked_at_the_start(place):
        return place % 1_000_000 < 1 << 18

    options, large = ("model.num_layers=1", "data.sequence_length=64"), tmp_path / "large"
    train(1, tmp_path / "probe", *options, with_a_bad_token(large, 300_000), "training.steps=1")
    [order] = (tmp_path / "probe").rglob("*shuffle_index.npy")
    second_rank_in_step_three = 64 * np.load(order)[[18, 19, 22, 23]].astype(int) + 8
    place = next(filterfalse(is_checked_at_the_start, second_rank_in_step_three))
    for message in endings(2, tmp_path / "run", *options, with_a_bad_token(large, place)):
        assert message.startswith(f"{large}.bin holds the token id 999, but")
    assert saved_names(tmp_path / "run") == ["2", "iter_0000002"]


@pytest.mark.slow
def test_a_run_follows_its_data_to_a_new_place_but_notices_other_data(tmp_path):
    here, run = write_corpus(tmp_path / "here", [range(200)]), tmp_path / "run"
    train(1, run, f"data.blend={here}", "training.steps=1")
    for suffix in ("bin", "idx"):
        shutil.move(f"{here}.{suffix}", tmp_path / f"there.{suffix}")
    train(1, run, f"data.blend={tmp_path}/there", "training.steps=2")
    write_corpus(here, [range(1, 201)])
    [message] = endings(1, run, f"data.blend={here}", "training.steps=3")
    assert "\n  data.blend was 1 documents (checksum " in message
    assert len(read_metrics(run)) == 2
