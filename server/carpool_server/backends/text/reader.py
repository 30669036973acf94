"""A request's rows of text, as tokens."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from carpool_batching import InvalidInput, RowLength, Tensors, TensorSpec
from carpool_server.backends.text.heads import Embedding
from carpool_server.backends.text.parameters import CUT_LEFT
from carpool_server.backends.text.repository import Repository
from carpool_server.backends.text.tokenizer import Tokenizer, Tokens
from carpool_server.common.names import listed

_MOST_KEPT_TEXTS, _MOST_KEPT_CHARACTERS = 512, 1024


class _Texts(NamedTuple):
    first: str
    second: str | None
    cut_left: bool


class Row(NamedTuple):
    tokens: Tokens
    unpooled: int
    """How many of the leading tokens the head is not to see."""


class Reader:
    def __init__(self, repository: Repository, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._repository = repository
        head = repository.head
        hides = isinstance(head, Embedding) and not head.pools_prompt
        prompts = repository.prompts.values() if hides else ()
        self._unpooled = {prompt: tokenizer.prompt_length(prompt) for prompt in prompts}
        # From a text's measuring until its run. Any thread may use it, as a miss only takes time.
        self._measured: dict[_Texts, Tokens] = {}

    def inputs(self) -> dict[str, TensorSpec]:
        required = TensorSpec("string", (None,))
        optional = TensorSpec("string", (None,), optional=True)
        inputs = {
            "embed": {"text": required},
            "rerank": {"query": required, "text": required},
            "classify": {"text": required, "text_pair": optional},
        }[self._repository.task]
        has_prompts = any(self._repository.prompts.values())
        return inputs | ({"prompt_name": optional} if has_prompts else {})

    def rows(self, feeds: Tensors, parameters: Mapping[str, object]) -> Iterator[Row]:
        for texts, unpooled in self._texts(feeds, parameters):
            kept = self._measured.pop(texts, None)
            yield Row(self._tokens(texts) if kept is None else kept, unpooled)

    def lengths(self, feeds: Tensors, parameters: Mapping[str, object]) -> Iterator[RowLength]:
        for texts, _ in self._texts(feeds, parameters):
            tokens = self._tokens(texts)
            if len(texts.first) + len(texts.second or "") <= _MOST_KEPT_CHARACTERS:
                if len(self._measured) >= _MOST_KEPT_TEXTS:
                    self._measured = {}
                self._measured[texts] = tokens
            yield RowLength(len(tokens.ids), tokens.was_cut)

    def prompt(self, name: str) -> str:
        """No name means the model's default."""
        prompts = self._repository.prompts
        if name and name not in prompts:
            raise InvalidInput(
                f"unknown prompt_name {name[:100]!r}; the model has {listed(sorted(prompts))}, "
                "and prompts under [text] adds more"
            )
        return prompts[name] if name else self._repository.default_prompt

    def _tokens(self, texts: _Texts) -> Tokens:
        tokens = self.tokenizer.encode(*texts)
        if not tokens.ids:
            raise InvalidInput("a text has no tokens, and this model adds none of its own")
        return tokens

    def _texts(
        self, feeds: Tensors, parameters: Mapping[str, object]
    ) -> Iterator[tuple[_Texts, int]]:
        cut_left = bool(parameters.get(CUT_LEFT, self._repository.cuts_left))
        if len({len(column) for column in feeds.values()}) > 1:
            raise InvalidInput(f"the inputs {listed(sorted(feeds))} need as many rows each")
        for values in zip(*feeds.values(), strict=True):
            row = dict(zip(feeds, values, strict=True))
            prompt = self.prompt(row.get("prompt_name", ""))
            if "query" in row:
                first, second = row["query"], row["text"]
            else:
                first, second = row["text"], row.get("text_pair") or None
            yield _Texts(prompt + first, second, cut_left), self._unpooled.get(prompt, 0)
