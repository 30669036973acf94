"""Texts to the token ids that a model takes. It never changes, so any thread may use it.

A `tokenizer.json` often keeps the truncation and padding of whoever saved it, so both are turned
off. Texts are cut here instead, which also shows how much was lost.
"""

import os
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from carpool_batching import InvalidInput
from carpool_server.backends.options import LoadError

# Or the library starts a thread for each of the host's cores, whatever the quota.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# Only the start of a huge text is read: first so many characters for each token that the model
# takes, then more if that was not enough.
_CHARACTERS_PER_TOKEN = (8, 48, 256)
# Cutting through a word changes its tokens, so this many to spare are read, and not used.
_SPARE_TOKENS = 128


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    was_cut: bool


class Token(NamedTuple):
    id: int
    text: str
    span: tuple[int, int] | None
    """In characters. A token that the model adds has none."""


class _Slot(NamedTuple):
    """A special token in the frame that the model puts around texts, or the place of a text."""

    text: int | None
    id: int
    type: int


class Tokenizer:
    def __init__(self, definition: str, max_tokens: int, lower_case: bool) -> None:
        try:
            self._library = library = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # It has no class of its own.
            raise LoadError(f"cannot read tokenizer.json: {error}") from None
        self.max_tokens = max_tokens
        library.no_truncation()
        library.no_padding()
        if lower_case:
            own = [library.normalizer] if library.normalizer else []
            library.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._frames = self._frame("a"), self._frame("a", "a")
        if max_tokens < len(self._frames[1]):
            raise LoadError(f"a length of {max_tokens} tokens leaves no room for text")

    def encode(self, text: str, second: str | None = None, cut_left: bool = False) -> Tokens:
        """A pair that is too long loses tokens from its longer side."""
        texts = [text] if second is None else [text, second]
        frame = self._frames[len(texts) - 1]
        room = self.max_tokens - (len(frame) - len(texts))
        # Where both are too long, which is the longer decides who gets the odd token.
        in_full = min(map(len, texts)) > room and len(texts) == 2
        read = [self._ids(each, cut_left, in_full) for each in texts]
        lengths = [len(ids) for ids, _ in read]
        kept = _shares(lengths, room)
        ids: list[int] = []
        types: list[int] = []
        for slot in frame:
            part = [slot.id]
            if slot.text is not None:
                whole, count = read[slot.text][0], kept[slot.text]
                part = whole[len(whole) - count :] if cut_left else whole[:count]
            ids += part
            types += [slot.type] * len(part)
        return Tokens(ids, types, kept != lengths or any(unread for _, unread in read))

    def prompt_length(self, prompt: str) -> int:
        """How many of the leading tokens are the prompt's, with those that open the frame."""
        return len(self.encode(prompt).ids) - (self._frames[0][-1].text is None) if prompt else 0

    def start_of(self, text: str, count: int) -> str:
        """The part of a text that makes its first `count` tokens."""
        head = text[: count * _CHARACTERS_PER_TOKEN[-1]]
        spans = self._library.encode_batch([_checked(head)], add_special_tokens=False)[0].offsets
        return head[: spans[count - 1][1]] if len(spans) > count else head

    def tokens(self, text: str, add_special_tokens: bool) -> list[Token]:
        """All of them, however many the model takes."""
        (found,) = self._library.encode_batch(
            [_checked(text)], add_special_tokens=add_special_tokens
        )
        each = zip(found.ids, found.tokens, found.offsets, found.special_tokens_mask, strict=True)
        return [Token(id, token, None if added else span) for id, token, span, added in each]

    def _ids(self, text: str, from_end: bool, in_full: bool) -> tuple[list[int], bool]:
        """Enough of a text's ids, and whether some of it was left unread."""
        enough = self.max_tokens + _SPARE_TOKENS
        for rate in _CHARACTERS_PER_TOKEN[-1:] if in_full else _CHARACTERS_PER_TOKEN:
            part = _checked(text[-enough * rate :] if from_end else text[: enough * rate])
            # Unlike `encode`, this lets go of the GIL.
            ids = self._library.encode_batch_fast([part], add_special_tokens=False)[0].ids
            if len(part) == len(text) or len(ids) >= enough:
                break
        return ids, len(part) < len(text)

    def _frame(self, *texts: str) -> list[_Slot]:
        found = self._library.encode(texts[0], pair=texts[1] if texts[1:] else None)
        frame: list[_Slot] = []
        for place, id, kind in zip(found.sequence_ids, found.ids, found.type_ids, strict=True):
            if place is None or not frame or frame[-1].text != place:
                frame.append(_Slot(place, id, kind))
        if sum(slot.text is not None for slot in frame) != len(texts):
            raise LoadError("the tokeniser gives no token for the text 'a'")
        return frame


def _shares(lengths: list[int], room: int) -> list[int]:
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"a text is not UTF-8: character {error.start} is half of a surrogate pair"
        raise InvalidInput(message) from None
    return text
