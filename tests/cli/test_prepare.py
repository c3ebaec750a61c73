"""`moe-plugin prepare`, with a tokenizer whose ids are the text's bytes."""

import errno
import gzip
import io
import json
import os
import tracemalloc
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset
from pyarrow import parquet
from transformers import AutoTokenizer

from moe_plugin.cli import main
from moe_plugin.training.data import pieces, token_files
from moe_plugin.training.data.documents import TEXT_DOCUMENT_CHARS, read_documents
from moe_plugin.training.data.tokenizer import DocumentTokenizer
from tests.support.training import train

END = 256
DOCUMENTS = ["First.", "Zoë's 🙂\nsecond\u2028one ", "third"]
LINES = "".join(json.dumps({"id": 1, "text": d}, ensure_ascii=False) + "\n" for d in DOCUMENTS)
TEXT = "A line.\n\n  Zoë's 🙂\n"
FAST = {"tokenizer_class": "PreTrainedTokenizerFast"}
GOOD = b'{"text": "a"}\n\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Megatron is imported already, and other tests in this process may use what this would hide.
    monkeypatch.setattr("moe_plugin.cli.prepare.prepare_for_megatron", lambda: None)
    save_tokenizer()


def save_tokenizer(specials=("<|endoftext|>",), unused=0, **settings):
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *(f"<{n}>" for n in range(unused))]
    vocabulary = {token: index for index, token in enumerate([*tokens, *specials])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **flags}
            for token in specials
        ],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }
    Path("bytes").mkdir(exist_ok=True)
    Path("bytes/tokenizer.json").write_text(json.dumps(spec | settings))


def prepare(content, *flags, name="in.jsonl"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return main(["prepare", "--tokenizer", "bytes", "--output", "out/v1.0", *flags, name])


def prepared(end=END):
    dataset = IndexedDataset("out/v1.0")
    assert list(dataset.document_indices) == list(range(len(dataset) + 1))
    assert {tokens[-1] for tokens in dataset[:]} == {end}
    return [bytes(tokens[:-1].tolist()).decode() for tokens in dataset[:]]


def assert_refused(status, capsys, message, wanted_status=2):
    error = capsys.readouterr().err.partition("error: ")[2]
    assert status == wanted_status
    assert message in error
    assert error.count("\n") == 1
    assert not [*Path().glob("out/*")]


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def table(**columns):
    parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


SAVED_AS = {
    "zstd, in two frames": lambda text: (
        zstd(text.encode("utf-8-sig")[:9]) + zstd(text.encode()[6:])
    ),
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [("in.jsonl", LINES, DOCUMENTS), ("shard_00", LINES, DOCUMENTS), ("in.txt", TEXT, [TEXT])],
)
def test_a_file_however_it_was_saved(form, name, content, documents):
    suffix = {"gzip": ".GZ", "zstd, in two frames": ".zst"}.get(form, "")
    assert prepare(SAVED_AS[form](content), name=name + suffix) == 0
    assert prepared() == documents
    assert sorted(os.listdir("out")) == ["v1.0.bin", "v1.0.idx", "v1.0.tokenizer"]


@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.large_string(), "dictionary"], ids=str)
def test_parquet_gives_the_tokens_of_json_lines(kind):
    texts = pyarrow.array([*DOCUMENTS, " "])
    texts = texts.dictionary_encode() if kind == "dictionary" else texts.cast(kind)
    assert prepare(table(id=range(4), text=texts), name="train-00000-of-00001.parquet") == 0
    assert prepared() == DOCUMENTS


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl"])
def test_a_null_is_left_out_as_a_blank_is(name):
    texts = [None, "a", "", None, "b"]
    lines = "\n".join(json.dumps({"text": text}) for text in texts)
    assert prepare(table(text=texts) if name == "in.parquet" else lines, name=name) == 0
    assert prepared() == ["a", "b"]


def test_a_parquet_page_that_fails_its_checksum_is_refused(capsys):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    parquet.write_table(pyarrow.table({"text": ["First."]}), file := io.BytesIO(), **options)
    status = prepare(file.getvalue().replace(b"First", b"Worst"), name="in.parquet")
    assert_refused(status, capsys, "checksum")


TURNS = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl"])
@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"messages": TURNS}, "text"),
        ({"messages": TURNS}, "messages"),
        ({"text": [{"from": "human", "value": "Why?"}]}, "text"),
        ({"prompt": "Why?", "completion": "Because."}, "text"),
    ],
)
def test_chat_data_is_sent_to_trl(name, record, field, capsys):
    columns = {key: [value] for key, value in record.items()}
    content = table(**columns) if name == "in.parquet" else json.dumps(record)
    status = prepare(content, "--field", field, name=name)
    assert_refused(status, capsys, "prompts as well as the answers; use TRL")


def prepare_folder(files):
    for name, content in files.items():
        Path("shards", name).parent.mkdir(parents=True, exist_ok=True)
        Path("shards", name).write_bytes(content)
    return main(["prepare", "--tokenizer", "bytes", "--output", "out/v1.0", "shards"])


def test_a_folder_gives_its_shards_in_order_and_not_what_describes_them():
    Path("elsewhere").mkdir()
    Path("elsewhere/0.jsonl").write_text('{"text": "linked"}')
    Path("shards").mkdir()
    Path("shards/c").symlink_to("../elsewhere")
    shards = {"b/1.json.gz": gzip.compress(b'{"text": "b"}'), "a.jsonl": GOOD}
    others = ("README.md", ".gitattributes", ".cache/a.lock", "b/_SUCCESS", "dataset_info.json")
    assert prepare_folder(shards | dict.fromkeys(others, b"No data.")) == 0
    assert prepared() == ["a", "b", "linked"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jsonl", "b.jsonl", "fetch.sh"], "such as shards/a.jsonl and shards/fetch.sh"),
        (["a.txt", "b.txt.incomplete"], "several formats"),
        (["README.md"], "shards holds no data"),
    ],
)
def test_a_folder_with_stray_files_or_none_is_refused(names, message, capsys):
    assert_refused(prepare_folder(dict.fromkeys(names, GOOD)), capsys, message)


def test_a_huge_document_is_tokenized_in_bounded_batches(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARS", 2000)
    monkeypatch.setattr(token_files, "_BATCH_CHARS", 5000)
    encode, sizes = DocumentTokenizer.encode, []

    def measured(self, texts):
        sizes.append(sum(map(len, texts)))
        return encode(self, texts)

    monkeypatch.setattr(DocumentTokenizer, "encode", measured)
    documents = ["a", TEXT * 3000, "b"]
    assert prepare(table(text=documents), name="in.parquet") == 0
    assert prepared() == documents
    assert max(sizes) < 10000


@pytest.mark.parametrize(
    ("length", "message"), [(200_000, "200,000 characters that cannot"), (400_000, "300,000 char")]
)
def test_a_document_that_cannot_be_read_in_bounded_memory(length, message, monkeypatch, capsys):
    monkeypatch.setattr(pieces, "MAX_PIECE_CHARS", 150_000)
    monkeypatch.setattr("moe_plugin.training.data.documents.MAX_LINE_CHARS", 300_000)
    monkeypatch.delattr(token_files, "_tokenize")
    status = prepare(GOOD + json.dumps({"text": "A" * length}).encode())
    assert_refused(status, capsys, f"in.jsonl, line 3 has {message}")


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl.zst"])
@pytest.mark.slow
def test_memory_stays_flat_at_ten_times_the_size(name):
    def peak(megabytes):
        texts = [os.urandom(1000).hex() for _ in range(500 * megabytes)]
        if name == "in.parquet":
            parquet.write_table(pyarrow.table({"text": texts}), name)  # as one row group
        else:
            Path(name).write_bytes(zstd("".join(f'{{"text": "{t}"}}\n' for t in texts).encode()))
        before = pyarrow.total_allocated_bytes()
        tracemalloc.start()
        documents = read_documents([Path(name)], "text", "reading")
        in_arrow = max(pyarrow.total_allocated_bytes() for _ in documents) - before
        _, in_python = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return in_arrow + in_python

    assert peak(60) < 1.5 * peak(6)


def test_several_untidy_files_in_order(monkeypatch, capsys):
    monkeypatch.setattr(token_files, "_BATCH_CHARS", 10)
    Path("first.txt").write_text(TEXT)
    Path("empty.txt").touch()
    lines = f'\n \n{LINES}{{"text": " "}}\n\ufeff{LINES.strip()}'.replace('"text"', '"body"')
    assert prepare(lines, "--field", "body", "first.txt", "empty.txt") == 0
    assert prepared() == (documents := [TEXT, *DOCUMENTS, *DOCUMENTS])
    output, bars = capsys.readouterr()
    assert f"{sum(len(d.encode()) + 1 for d in documents)} tokens in 7 documents" in output
    assert "data.blend=out/v1.0 and model.vocab_size=257" in output
    assert "tokenizing: 100%" in bars
    assert "empty.txt has no text" in bars


@pytest.mark.parametrize("line", ["A line of some length.\n", "no end of line "])
def test_long_text_is_cut_and_none_is_lost(line):
    assert prepare(text := line * 15000, name="in.txt") == 0
    documents = prepared()
    assert "".join(documents) == text
    assert max(map(len, documents)) <= 2 * TEXT_DOCUMENT_CHARS < len(text)
    assert "\n" not in line or all(document.endswith(line) for document in documents)


def test_saved_truncation_padding_and_added_tokens_do_not_apply():
    end = {"id": "<|endoftext|>", "ids": [END], "tokens": ["<|endoftext|>"]}
    template = [{"SpecialToken": {"id": end["id"], "type_id": 0}}]
    template += [{"Sequence": {"id": "A", "type_id": 0}}]
    save_tokenizer(
        truncation={"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        padding={"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None}
        | {"pad_id": 0, "pad_type_id": 0, "pad_token": "<0x00>"},
        post_processor={"type": "TemplateProcessing", "special_tokens": {end["id"]: end}}
        | {"single": template, "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}]},
    )
    assert prepare(LINES) == 0
    assert prepared() == DOCUMENTS


@pytest.mark.parametrize("source", ["bytes", "bytes/tokenizer.json"])
@pytest.mark.parametrize(
    ("file", "declared"),
    [
        ("tokenizer_config", {"added_tokens_decoder": {"257": {"content": "<think>"}}}),
        ("tokenizer_config", {"additional_special_tokens": ["<think>"]}),
        ("special_tokens_map", {"bos_token": "<think>"}),
        ("added_tokens", {"<think>": 257}),
    ],
    ids=str,
)
def test_a_token_that_is_declared_beside_the_tokenizer_is_one_id(source, file, declared):
    Path("bytes/tokenizer_config.json").write_text(json.dumps(FAST))
    extra = FAST if file == "tokenizer_config" else {}
    Path(f"bytes/{file}.json").write_text(json.dumps(declared | extra))
    tokenizer = DocumentTokenizer(source)
    assert tokenizer.encode(["a<think>b"]) == [[97, 257, 98]]
    assert tokenizer.vocab_size == 258


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
# A Zstandard frame that declares a window of 2 GiB, and holds one raw block of one byte.
LONG_WINDOW = b"\x28\xb5\x2f\xfd\x00\xa8" + b"\x09\x00\x00a"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part.parquet", LFS, "is a Git LFS pointer"),
        ("part.txt", LFS.replace("\n", "\r\n"), "is a Git LFS pointer"),
        ("part.gz", "<!DOCTYPE html>\n<title>404</title>", "is a web page"),
        ("part.txt", '<?xml version="1.0"?>\n<Error>AccessDenied', "is a web page"),
        ("part.txt.gz", "Rate limit exceeded", "cannot be read (zlib"),
        ("part.jsonl.zst", "Rate limit exceeded", "cannot be read (ZSTD"),
        ("part.zst", zstd(LINES.encode())[:-9], "cannot be read"),
        ("part.parquet", "text", "cannot be read (Parquet"),
        ("part.parquet", table(body=["a"]), "has no 'text' (its keys: 'body')"),
        ("part.gz", gzip.compress(LINES.encode(), mtime=0)[:-3], "cannot be read (Truncated"),
        ("part.gz", gzip.compress(b"text", mtime=0)[:-8] + bytes(8), "cannot be read (zlib"),
        ("part.jsonl.zst", "", "has 0 bytes"),
        ("part.txt.gz", "", "has 0 bytes"),
        ("part.parquet", "", "cannot be read (Parquet file size is 0 bytes"),
        (
            "part.zst",
            LONG_WINDOW,
            "cannot be read (its Zstandard window is larger than 128 MiB); re",
        ),
        ("part.CSV", "id,text\n1,First.\n", "is a .csv file"),
        ("part.tsv.gz", gzip.compress(b"id\ttext\n", mtime=0), "is a .tsv file"),
        ("part.parquet", b"PAR1\x15\x04\xff\x00", "cannot be read"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_file_is_what_its_name_says_or_is_refused(name, content, message, capsys):
    assert_refused(prepare(content, name=name), capsys, f"{name} {message}")


def test_a_web_page_that_is_named_as_one_is_text():
    assert prepare("<html>Hello</html>", name="page.html") == 0
    assert prepared() == ["<html>Hello</html>"]


def test_saved_dropout_does_not_apply():
    vocabulary = {"a": 0, "aa": 1, "</s>": 2}
    save_tokenizer((), model={"type": "BPE", "vocab": vocabulary, "merges": ["a a"], "dropout": 1})
    assert DocumentTokenizer("bytes/tokenizer.json").encode(["aaaa"]) == [[1, 1]]


@pytest.mark.parametrize(("unused", "dtype"), [(40000, np.uint16), (70000, np.int32)])
def test_the_dtype_holds_every_id(unused, dtype):
    save_tokenizer(unused=unused)
    assert prepare(LINES) == 0
    assert prepared(end=END + unused) == DOCUMENTS
    assert IndexedDataset("out/v1.0").index.dtype == dtype


@pytest.mark.parametrize(
    ("stated", "flags", "end"),
    [
        (None, (), END),
        ("<stop>", (), END + 1),
        ({"__type": "AddedToken", "content": "<stop>"}, (), END + 1),
        ("<stop>", ("--end-token", "<halt>"), END + 2),
    ],
)
def test_the_end_token(stated, flags, end):
    save_tokenizer(("</s>", "<stop>", "<halt>"))
    Path("bytes/tokenizer_config.json").write_text(json.dumps(FAST | {"eos_token": stated}))
    assert prepare(LINES, *flags) == 0
    assert prepared(end) == DOCUMENTS


@pytest.mark.parametrize("specials", [(), ("</s>", "<eos>")])
def test_an_unclear_end_token_is_not_guessed(specials, capsys):
    save_tokenizer(specials)
    assert_refused(prepare(LINES), capsys, "pass --end-token")


def test_a_tokenizer_by_name(monkeypatch, capsys):
    load = AutoTokenizer.from_pretrained

    def from_the_hub(name, **options):
        if name != "someone/bytes":
            raise OSError("404 Client Error.\n\nAnd much more.")
        return load("bytes", **options)

    Path("bytes/tokenizer_config.json").write_text(json.dumps(FAST))
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", from_the_hub)
    status = prepare(LINES, "--tokenizer", "someone/bites")
    assert_refused(status, capsys, "someone/bites cannot be loaded (404 Client Error)")
    assert prepare(LINES, "--tokenizer", "someone/bytes") == 0
    assert prepared() == DOCUMENTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + b'{"text": "b', "in.jsonl, line 3 is not valid JSON (Unterminated string"),
        (GOOD + b"[" * 100000, "in.jsonl, line 3 is not valid JSON"),
        (GOOD + b'["b"]', "in.jsonl, line 3 is not an object"),
        (GOOD + b'{"Text": "b"}', "line 3 has no 'text' (its keys: 'Text'); pass --field Text"),
        (GOOD + b'{"text": 7}', "line 3 has 7 as its 'text'"),
        (GOOD + b'{"text": "\\ud83d"}', "line 3 has '\\ud83d'"),
        (GOOD + b'{"text": "Zo\xeb"}', "line 3 is not UTF-8"),
        (gzip.compress(GOOD, mtime=0), "if it is compressed, end its name in .gz"),
        (b"\n", "no text in in.jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_any_tokenizing(content, message, monkeypatch, capsys):
    monkeypatch.setattr(token_files, "_BATCH_CHARS", 1)
    monkeypatch.delattr(DocumentTokenizer, "encode")
    assert_refused(prepare(content), capsys, message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\n" * 50000 + b"Zo\xeb\n", "line 50001 is not UTF-8"),
        ("ab".encode("utf-16-le"), "line 1 has a zero byte"),
    ],
    ids=["latin-1", "utf-16"],
)
def test_text_in_another_encoding(content, message, capsys):
    assert_refused(prepare(content, name="in.txt"), capsys, f"in.txt, {message}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["gone.txt"], "gone.txt does not exist"),
        ([os.devnull], "null is not a regular file"),
        (["--tokenizer", "./gone"], "No such file"),
        (["--tokenizer", "in.jsonl"], "holds no tokenizer"),
        (["--end-token", "<gone>"], "no token '<gone>'"),
        (["--output", "out/"], "such as out/corpus"),
    ],
)
def test_a_bad_argument(flags, message, capsys):
    assert_refused(prepare(GOOD, *flags), capsys, message)


@pytest.mark.parametrize("appears", ["before", "meanwhile"])
@pytest.mark.parametrize("suffix", ["bin", "idx", "tokenizer"])
def test_earlier_data_is_never_replaced(suffix, appears, monkeypatch, capsys):
    earlier = Path(f"out/v1.0.{suffix}")
    earlier.parent.mkdir()
    if appears == "before":
        earlier.write_text("earlier")
    else:
        monkeypatch.setattr(os, "fsync", lambda _: earlier.write_text("earlier"))
    assert prepare(LINES) == 2
    assert f"{earlier} exists" in capsys.readouterr().err
    assert {path: path.read_text() for path in Path("out").iterdir()} == {earlier: "earlier"}


def test_the_record_of_removed_data_is_replaced():
    assert prepare(GOOD) == 0
    os.remove("out/v1.0.bin")
    os.remove("out/v1.0.idx")
    assert prepare(LINES) == 0
    assert json.loads(Path("out/v1.0.tokenizer").read_text())["documents"] == len(DOCUMENTS)


def test_a_full_disk_leaves_nothing(monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert_refused(prepare(LINES), capsys, "No space left", wanted_status=1)


def test_an_interrupt_leaves_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(DocumentTokenizer, "encode", interrupt)
    assert prepare(LINES) == 130
    assert os.listdir("out") == []


@pytest.mark.slow
def test_the_output_trains(tmp_path):
    assert prepare("\n".join(json.dumps({"text": topics[name]}) for name in sorted(topics))) == 0
    data = (f"data.blend={tmp_path}/out/v1.0", "model.vocab_size=257")
    metrics = train(1, tmp_path / "run", *data, "training.steps=20")
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 1
