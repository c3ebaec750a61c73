"""A long document gives the same tokens in pieces as it does whole."""

import random
from pydoc_data.topics import topics

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from moe_plugin.training.data import pieces
from moe_plugin.training.data.documents import Document
from moe_plugin.training.data.tokenizer import DocumentTokenizer

PROSE = topics["types"][:6000]
# Runs that are longer than the context of a cut, and text in which a word's end is no safe cut.
AWKWARD = ("1234567" * 200, "\n" + " " * 1500 + "\n", "ab" * 700, "<|end of it|>" * 30)
AWKWARD += ("it's we'll " * 30, "Zoe\u0308 " * 50, "世界。" * 100)
WORDS = Regex(r" ?\p{L}+('s|'ll)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+")
PREFIX = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
KINDS = {
    "words by a pattern": (normalizers.NFC(), pre_tokenizers.Split(WORDS, "isolated")),
    "merges across words, and a prefix": (PREFIX, None),
    "unigram": (normalizers.Strip(), pre_tokenizers.Metaspace()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_pieces_have_the_tokens_of_the_whole(kind, tmp_path, monkeypatch):
    whole = Tokenizer(models.BPE())
    whole.normalizer, whole.pre_tokenizer = KINDS[kind]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<|end of it|>"], show_progress=False
    )
    whole.train_from_iterator([PROSE, *(part[:100] for part in AWKWARD)], trainer)
    if kind == "unigram":
        # Its own trainer's scores vary from run to run, and change when saved as JSON.
        tokens = sorted(whole.get_vocab(), key=whole.token_to_id)
        whole.model = models.Unigram([(token, -1.0) for token in tokens], unk_id=0)
    whole.save(str(tmp_path / "tokenizer.json"))
    tokenizer = DocumentTokenizer(str(tmp_path), end_token="<|end of it|>")

    monkeypatch.setattr(pieces, "PIECE_CHARS", 700)
    text = " ".join(random.Random(0).choices([*AWKWARD, PROSE[:900], PROSE[900:1700]], k=80))
    cut = list(pieces.cut_into_pieces(Document(text, "a test"), tokenizer))
    encoded = zip(cut, tokenizer.encode([piece.text for piece in cut]), strict=True)
    joined = [id_ for piece, ids in encoded for id_ in ids[piece.repeated_tokens :]]
    assert joined == whole.encode(text).ids
    assert len(cut) > len(text) / 1400
