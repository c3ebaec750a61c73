"""Tokenize text, JSON Lines or Parquet into Megatron's .bin and .idx files."""

import argparse
import contextlib
import os
import shlex
from pathlib import Path

from moe_plugin.cli.train import prepare_for_megatron
from moe_plugin.errors import SettingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="Parquet; or text or JSON Lines, plain, .gz or .zst; or a folder of them",
    )
    parser.add_argument(
        "--tokenizer",
        required=True,
        help="a tokenizer.json, its folder, or a model's name on the Hugging Face Hub",
    )
    parser.add_argument(
        "--output", required=True, metavar="PREFIX", help="write PREFIX.bin and PREFIX.idx"
    )
    parser.add_argument("--field", default="text", help="the key or the column of the text")
    parser.add_argument(
        "--end-token", metavar="TOKEN", help="what ends a document (default: the tokenizer's own)"
    )


def run(options: argparse.Namespace) -> int:
    from moe_plugin.training.data.corpus_files import find_files
    from moe_plugin.training.data.documents import read_documents
    from moe_plugin.training.data.pieces import cut_into_pieces
    from moe_plugin.training.data.token_files import require_free, write_tokens
    from moe_plugin.training.data.tokenizer import DocumentTokenizer

    prefix = _prefix(options.output)
    require_free(prefix)
    files = find_files(options.files)
    tokenizer = DocumentTokenizer(options.tokenizer, options.end_token)
    # Checking is the smaller part of the work, and a bad line then wastes no hours of tokenizing.
    with contextlib.closing(read_documents(files, options.field, "checking")) as documents:
        count = sum(piece.is_last for d in documents for piece in cut_into_pieces(d, tokenizer))
    if not count:
        raise SettingError(f"There is no text in {', '.join(map(str, options.files))}.")

    prepare_for_megatron()
    with contextlib.closing(read_documents(files, options.field, "tokenizing")) as documents:
        tokens = write_tokens(documents, tokenizer, prefix)
    print(
        f"Wrote {prefix}.bin and .idx: {tokens:,} tokens in {count:,} document{'s' * (count > 1)}, "
        f"each ending in {tokenizer.end_token} (id {tokenizer.end_id}).\n"
        f"Train with {shlex.quote(f'data.blend={prefix}')} and model.vocab_size="
        f"{tokenizer.vocab_size} or more."
    )
    return 0


def _prefix(output: str) -> Path:
    prefix = output.removesuffix(".bin").removesuffix(".idx")
    if os.path.basename(prefix) in ("", ".", ".."):
        example = os.path.join(prefix, "corpus")
        raise SettingError(f"--output {output} names no file; use a prefix, such as {example}.")
    return Path(prefix).expanduser()
