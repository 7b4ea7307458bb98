"""A long text as windows of a prefix and a suffix, tokenised a piece at a time."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.core.tokens import Encoder

_PIECE, _MARGIN = 20_000, 1_000  # characters
_SPARE = 8  # extra tokens read past a window's end, so that cutting the text cannot change the window's tokens

Token = tuple[int, int, int]  # its id, and the characters at which it starts and ends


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
        recent: deque[Token] = deque(maxlen=self.size)
        for count, token in enumerate(self._tokens(text), 1):
            recent.append(token)
            if count >= self.size and (count - self.size) % stride == 0:
                yield self._window(list(recent))

    def by_characters(self, text: str, stride: int) -> Iterator[Window]:
        """The paper's way: each window is tokenised afresh, even from the middle of a word."""
        for start in range(0, len(text), stride):
            length = 8 * self.size
            while len(tokens := self._between(text, start, start + length)) < self.size + _SPARE:
                if start + length >= len(text):
                    break
                length *= 2
            if len(tokens) >= self.size:
                yield self._window(tokens[: self.size])

    def _tokens(self, text: str) -> Iterator[Token]:
        """Each piece is tokenised with a margin on both sides, so the tokens are those of the whole text."""
        for start in range(0, len(text), _PIECE):
            tokens = self._between(text, max(start - _MARGIN, 0), start + _PIECE + _MARGIN)
            yield from (token for token in tokens if start < max(token[2], 1) <= start + _PIECE)

    def _between(self, text: str, start: int, end: int) -> list[Token]:
        """Tokenise text[start:end]. A token starts where the last one ended, unless the two split a character."""
        ids, offsets = self.encoder.with_offsets(text[start:end])
        ends = [0] + [last for _, last in offsets]
        return [(ids[at], start + min(first, ends[at]), start + last) for at, (first, last) in enumerate(offsets)]

    def _window(self, tokens: list[Token]) -> Window:
        return Window(
            self.encoder.bos_ids + tuple(token[0] for token in tokens), tokens[-self.suffix][1], tokens[-1][2]
        )
