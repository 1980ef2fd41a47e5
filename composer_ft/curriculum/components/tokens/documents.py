"""Tokenise documents of any length piece by piece, to the tokens that the tokenizer gives them whole."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.chunks import in_chunks

_OVERLAP = 512
"""The characters of its neighbours that a piece is tokenised with. No token depends on text further away."""


class Piece(NamedTuple):
    """A document, or a stretch of one with the text around it."""

    text: str
    place: str = ""
    before: str = ""
    after: str = ""

    @property
    def size(self) -> int:
        return len(self.text)


def pieces_of(blocks: Iterable[str], place: str) -> Iterator[Piece]:
    """Give each block of one document the text around it."""
    before = ""
    for block, following in pairwise(chain(blocks, [""])):
        yield Piece(block, place, before, following[:_OVERLAP])
        before = block[-_OVERLAP:]


@dataclass(frozen=True)
class DocumentTokenizer:
    """Puts the tokenizer's own special tokens around each document, and then the end of text."""

    tokenizer: Any
    opening: list[int]
    closing: list[int]
    is_legacy: bool
    """Edition 1 adds only the end of text, and tokenises each piece as if it stood alone."""

    @classmethod
    def of(cls, context: Context) -> "DocumentTokenizer":
        context.require_tokenizer()
        tokenizer = context.tokenizer
        opening, closing = ([], []) if context.is_legacy else special_tokens_of(tokenizer)
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        return cls(tokenizer, opening, closing if end in (None, *closing) else [*closing, end], context.is_legacy)

    def tokens_of(self, pieces: Sequence[Piece]) -> list[int]:
        return self.tokens_and_origins(pieces)[0]

    def tokens_and_origins(self, pieces: Sequence[Piece]) -> tuple[list[int], list[tuple[int, str]]]:
        """The tokens, and for each document that begins among them its first token's position and its place."""
        tokens: list[int] = []
        origins = []
        for chunk in in_chunks(pieces):
            for piece, own in zip(chunk, self._without_special_tokens(chunk), strict=True):
                if not piece.before:
                    origins.append((len(tokens), piece.place))
                # The text may spell them out.
                if not piece.before and own[: len(self.opening)] != self.opening:
                    tokens += self.opening
                tokens += own
                if not piece.after and (self.is_legacy or own[-len(self.closing) :] != self.closing):
                    tokens += self.closing
        return tokens, origins

    def _without_special_tokens(self, pieces: list[Piece]) -> list[list[int]]:
        has_neighbours = any(piece.before or piece.after for piece in pieces)
        if self.is_legacy or not (has_neighbours and self.tokenizer.is_fast):
            return list(tokenise(self.tokenizer, [piece.text for piece in pieces])["input_ids"])
        texts = [piece.before + piece.text + piece.after for piece in pieces]
        encoded = tokenise(self.tokenizer, texts, return_offsets_mapping=True)
        return list(map(_beginning_within, pieces, encoded["input_ids"], encoded["offset_mapping"]))


def _beginning_within(piece: Piece, tokens: list[int], offsets: list[tuple[int, int]]) -> list[int]:
    first = len(piece.before)
    stop = first + len(piece.text) + (not piece.after)  # A space at the very end may be said to begin after it.
    return [token for token, (start, _) in zip(tokens, offsets, strict=True) if first <= start < stop]


def tokenise(tokenizer: Any, texts: list[str], **options: Any) -> Any:
    """Tokenise texts as they are, with no special token added."""
    for text in texts:
        text.encode()  # JSON can hold half of a character, of which the tokenizer's own error says nothing.
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)


def special_tokens_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a text, and those that it puts after."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    own = [place for place, is_special in enumerate(encoded["special_tokens_mask"]) if not is_special]
    return (encoded["input_ids"][: own[0]], encoded["input_ids"][own[-1] + 1 :]) if own else ([], [])
