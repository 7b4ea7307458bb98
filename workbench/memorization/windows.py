"""A long text as windows of a prefix and a suffix, tokenised a piece at a time."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.core.tokens import Encoder, Located

_SPARE = 8  # extra tokens read past a window's end, so that cutting the text cannot change the window's tokens


@dataclass(frozen=True)
class Window:
    ids: tuple[int, ...]
    start: int  # the character at which the suffix starts
    end: int


@dataclass(frozen=True)
class WindowCutter:
    """Cuts a text into windows. A BOS token, if the tokenizer uses one, starts each window and counts as prefix."""

    encoder: Encoder
    prefix: int
    suffix: int

    @property
    def size(self) -> int:
        return self.prefix + self.suffix - len(self.encoder.bos_ids)

    def by_tokens(self, text: str, stride: int) -> Iterator[Window]:
        recent: deque[Located] = deque(maxlen=self.size)
        for count, token in enumerate(self.encoder.located(text), 1):
            recent.append(token)
            if count >= self.size and (count - self.size) % stride == 0:
                yield self._window(list(recent))

    def by_characters(self, text: str, stride: int) -> Iterator[Window]:
        """The paper's way: each window is tokenised afresh, even from the middle of a word."""
        for start in range(0, len(text), stride):
            length = 8 * self.size
            while len(tokens := self.encoder.located_between(text, start, start + length)) < self.size + _SPARE:
                if start + length >= len(text):
                    break
                length *= 2
            if len(tokens) >= self.size:
                yield self._window(tokens[: self.size])

    def _window(self, tokens: list[Located]) -> Window:
        return Window(
            self.encoder.bos_ids + tuple(token[0] for token in tokens), tokens[-self.suffix][1], tokens[-1][2]
        )
