"""Cuts a long document into pieces that give the same tokens as the whole of it.

A tokenizer takes hundreds of bytes of memory for each character of the text that it is given.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from moe_plugin.errors import SettingError
from moe_plugin.training.data.documents import Document
from moe_plugin.training.data.tokenizer import DocumentTokenizer

PIECE_CHARS = 2**16
MAX_PIECE_CHARS = 2**22

# How far the tokenizer is shown the text on each side of a cut.
_CONTEXT_CHARS = 512
# The end of a word. A cut within one, or within a run of digits or spaces, could change tokens
# that lie beyond the context.
_WORD_END = re.compile(r"\w\b")
_TRIES_PER_PIECE = 8


class Piece(NamedTuple):
    """Starts with the end of the piece before, since tokenizers treat the start of a text apart."""

    text: str
    repeated_tokens: int  # How many of its first tokens belong to the piece before.
    is_last: bool


def cut_into_pieces(document: Document, tokenizer: DocumentTokenizer) -> Iterator[Piece]:
    text, start, repeated_tokens = document.text, 0, 0

    def until(end: int) -> Piece:
        if end - start > MAX_PIECE_CHARS:
            raise SettingError(
                f"{document.place} has {end - start:,} characters that cannot be tokenized in "
                f"parts, and more than {MAX_PIECE_CHARS:,} take too much memory; split the "
                "document into shorter ones."
            )
        return Piece(text[start:end], repeated_tokens, end == len(text))

    for position in range(PIECE_CHARS, len(text) - PIECE_CHARS, PIECE_CHARS):
        if found := _find_cut(text, position, tokenizer):
            cut, context_tokens = found
            yield until(cut)
            start, repeated_tokens = cut - _CONTEXT_CHARS, context_tokens
    yield until(len(text))


def _find_cut(text: str, position: int, tokenizer: DocumentTokenizer) -> tuple[int, int] | None:
    """A place soon after `position` where what follows does not change the tokens before it.

    Also returns the number of tokens in the context that leads up to it.
    """
    limit = position + PIECE_CHARS
    for word in itertools.islice(_WORD_END.finditer(text, position, limit), _TRIES_PER_PIECE):
        if (cut := word.end()) == limit:  # The search ends here, but the word may not.
            break
        first, last = cut - _CONTEXT_CHARS, cut + _CONTEXT_CHARS
        before, across = tokenizer.encode([text[first:cut], text[first:last]])
        if across[: len(before)] == before:
            return cut, len(before)
    return None
