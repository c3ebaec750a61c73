"""A tokenizer's fingerprint, and its record beside prepared data."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from moe_plugin.errors import SettingError
from moe_plugin.training.data.documents import Document
from moe_plugin.training.data.token_files import write_tokens
from moe_plugin.training.data.tokenizer import DocumentTokenizer, tokenizer_fingerprint
from tests.support.corpora import write_corpus
from tests.support.ranks import on_ranks

TOKENS = ("</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "bc", "abc")
MERGES = (("a", "b"), ("b", "c"), ("ab", "c"))


def byte_pairs(tokens=TOKENS, merges=MERGES, **parts):
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def saved(tokenizer, path):
    tokenizer.save(str(path))
    return str(path)


def test_the_fingerprint_is_the_same_however_the_tokenizer_was_saved(tmp_path):
    plain = saved(byte_pairs(), tmp_path / "plain.json")
    bos = processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 0)])
    for_chat = byte_pairs(post_processor=bos)
    for_chat.enable_truncation(4)
    for_chat.enable_padding(length=512, pad_token="</s>")
    PreTrainedTokenizerFast(
        tokenizer_object=for_chat, eos_token="</s>", chat_template="{{ messages }}"
    ).save_pretrained(tmp_path / "chat")
    older = json.loads(Path(plain).read_text())
    older["model"]["merges"] = [" ".join(pair) for pair in MERGES]
    (tmp_path / "older.json").write_text(json.dumps(older, sort_keys=True))

    sources = ("plain.json", "chat", "older.json")
    fingerprints = {tokenizer_fingerprint(str(tmp_path / source)) for source in sources}
    assert fingerprints == {DocumentTokenizer(plain, end_token="a").fingerprint}
    # Data and checkpoints store it, so a later release must compute the same one.
    assert fingerprints == {"6b1d9618a1c7b38d"}


def test_the_fingerprint_differs_if_the_ids_do(tmp_path):
    tokenizers = [
        byte_pairs(),
        byte_pairs(tokens=(*TOKENS[:-2], "abc", "bc")),
        byte_pairs(tokens=(*TOKENS, "<new>")),
        byte_pairs(merges=(MERGES[1], MERGES[0], MERGES[2])),
        byte_pairs(normalizer=normalizers.NFC()),
        byte_pairs(normalizer=normalizers.Lowercase()),
        byte_pairs(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
        Tokenizer(models.WordLevel({"no": 0, "unknown": 1})),
    ]
    fingerprints = {tokenizer_fingerprint(saved(t, tmp_path / "each.json")) for t in tokenizers}
    assert len(fingerprints) == len(tokenizers)


def tokenizers_of(folder, sections):
    from moe_plugin.training.config.sections import DataSection
    from moe_plugin.training.data.corpus import open_corpora

    def opened(blend, validation):
        data = DataSection(sequence_length=4, blend=blend, validation=validation)
        try:
            return open_corpora(data, 300, folder)[0].tokenizer
        except SettingError as error:
            return str(error)

    return [opened(*section) for section in sections]


def test_opened_data_knows_its_tokenizer_and_has_only_one(tmp_path):
    def prepared(name, **parts):
        source = saved(byte_pairs(**parts), tmp_path / f"{name}.json")
        write_tokens([Document("Some text.", "a test")], DocumentTokenizer(source), tmp_path / name)
        return str(tmp_path / name)

    ours, same, cut, stale = map(prepared, ("ours", "same", "cut", "stale"))
    other = prepared("other", normalizer=normalizers.Lowercase())
    megatrons = write_corpus(tmp_path / "megatrons", [range(9)])
    Path(f"{cut}.tokenizer").write_text('{"finger')
    write_corpus(stale, [range(9)])
    refusals = {
        (f"{ours} {megatrons} {other}", None): f"{ours}.json, and {other} with {other}.json, which",
        (ours, other): f"and data.validation with {other}.json",
        (cut, None): f"{cut}.tokenizer is not the record",
        (stale, None): f"describes 11 tokens in 1 documents, but {stale}.idx has 9 in 1",
    }
    sections = [(megatrons, None), ([megatrons, ours, same], None), (megatrons, ours), *refusals]
    first, second = on_ranks(2, tokenizers_of, tmp_path, sections)
    unknown, blended, validated, *messages = first
    assert first == second
    assert unknown is None
    assert blended == validated
    assert blended.fingerprint == tokenizer_fingerprint(f"{ours}.json")
    assert (blended.source, blended.end_token, blended.end_id) == (f"{ours}.json", "</s>", 0)
    for message, wanted in zip(messages, refusals.values(), strict=True):
        assert wanted in message
