"""Prompts, answers and text as token ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any
from unicodedata import category

from workbench.core.characters import PARTIAL, token_bytes, whole_characters
from workbench.core.templates import Rendered, render_chat, turn_end
from workbench.inputs.cases import Case, Prompt, check_prompt
from workbench.inputs.spacing import spaced
from workbench.support.errors import WorkbenchError

_LONG, _PIECE, _MARGIN = 100_000, 20_000, 1_000  # characters; a long passage is tokenised a piece at a time

Located = tuple[int, int, int]  # a token's id, and the characters at which it starts and ends


@dataclass(frozen=True)
class Tokens:
    """One sequence. Tokens after the first `prompt_length` count as generated."""

    ids: tuple[int, ...]
    prompt_length: int
    answer_length: int = 0  # trailing tokens that are only there to be scored
    branches: tuple[tuple[int, ...], ...] = ()  # continuations that are each run after `ids`, to score several answers

    @property
    def paths(self) -> list[tuple[int, ...]]:
        return [self.ids + branch for branch in self.branches] or [self.ids]

    @property
    def end(self) -> int:
        """Where negative positions count back from."""
        return len(self.ids) - self.answer_length


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Encoder:
    """Tokenises for one model. It never changes the tokenizer's settings."""

    def __init__(self, tokenizer: Any, context: int | None, vocabulary: int) -> None:
        self.template_args: Mapping[str, Any] = {}
        self.tokenizer, self.context, self.vocabulary = tokenizer, context, vocabulary
        self._turn_ends: dict[str, int | None] = {}  # by template
        plain, marked = self._bare("a"), tuple(tokenizer.encode("a"))
        # What the tokenizer puts before a text (a BOS, or nothing). An EOS after it would end the prompt.
        self.bos_ids = marked[: marked.index(plain[0])] if plain and plain[0] in marked else ()

    def prompt(self, prompt: Prompt, room: int = 0) -> Tokens:
        """A prompt, which must leave `room` tokens of the context free."""
        prompt = check_prompt(prompt)
        ids = self._encode(self._render(prompt, may_think=True).text, prompt)
        if not ids:
            raise WorkbenchError(f"The prompt {prompt!r:.80} has no tokens. Give some text for the model to continue.")
        self.check_fits(len(ids), room)
        return Tokens(ids, len(ids))

    def with_answers(self, case: Case, prompt: Prompt) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
        """The prompt's tokens, and those of the prompt with each answer after it, right ones first."""
        answers = case.rights + case.wrongs
        if not prompt:
            return (self.start_id,), [self._known((self.start_id, *self._bare(each))) for each in answers]
        text, gap = self._render(prompt)
        if gap is not None:
            answers = [gap + (answer if case.verbatim else answer.lstrip(" ")) for answer in answers]
        elif not case.verbatim:
            answers = [spaced(text, answer) for answer in answers]
        own, joined = self._encode(text, prompt), [self._encode(text + answer, prompt) for answer in answers]
        intact = [ids[: len(own)] == own for ids in joined]
        if case.verbatim and len(answers) > 2 and any(intact) and not text[-1].isspace():
            # After "16", the answer "00" must not become the token "1600" and compete with "16" itself.
            joined = [joined[at] if intact[at] else own + self.continuation(each) for at, each in enumerate(answers)]
        return own, joined

    @property
    def start_id(self) -> int:
        """The token that begins a document, even if the tokenizer does not add it."""
        starts = (*self.bos_ids, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, 0)
        return next(token for token in starts if token is not None)

    @property
    def turn_end(self) -> int | None:
        """The token with which the chat template ends a reply."""
        template = f"{self.tokenizer.chat_template} {self.template_args}"
        if template not in self._turn_ends:
            self._turn_ends[template] = turn_end(self.tokenizer, self.template_args)
        return self._turn_ends[template]

    def as_reply(self, prompt: Prompt, text: str) -> str:
        """The start of a reply as the model would write it: after a space, if its template puts one there."""
        gap = self._render(prompt, may_think=True).gap
        return gap + text.lstrip(" ") if gap else text

    def continuation(self, text: str) -> tuple[int, ...]:
        """Tokens that spell the text after other text, without the space that SentencePiece puts before a start."""
        for anchor in ("\n", "0"):
            before, ids = self._bare(anchor), self._bare(anchor + text)
            if before and ids[: len(before)] == before and len(ids) > len(before):
                return self._known(ids[len(before) :])
        return self._known(self._bare(text))

    def text(self, passage: str) -> Iterator[int]:
        """A passage's tokens, without a BOS. Those of a long one are made as they are asked for."""
        if len(passage) <= _LONG or not getattr(self.tokenizer, "is_fast", False):
            return iter(self._encode(passage, passage)[len(self.bos_ids) :])
        has_bos = self._bare(passage[:_MARGIN])[: len(self.bos_ids)] == self.bos_ids
        return islice((token for token, _, _ in self.located(passage)), len(self.bos_ids) * has_bos, None)

    def located(self, text: str) -> Iterator[Located]:
        """Each piece is tokenised with a margin on both sides, so the tokens are those of the whole text."""
        for start in range(0, len(text), _PIECE):
            tokens = self.located_between(text, max(start - _MARGIN, 0), start + _PIECE + _MARGIN)
            yield from (token for token in tokens if start < max(token[2], 1) <= start + _PIECE)

    def located_between(self, text: str, start: int, end: int) -> list[Located]:
        """A token starts where the one before it ended, unless they share a character."""
        ids, offsets = self.with_offsets(text[start:end])
        ends = [0] + [last for _, last in offsets]
        return [(ids[at], start + min(first, ends[at]), start + last) for at, (first, last) in enumerate(offsets)]

    def with_offsets(self, text: str) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
        """A text's tokens without a BOS, and the characters of each. Some tokenizers leave a leading space out."""
        if not getattr(self.tokenizer, "is_fast", False):
            raise WorkbenchError("This needs character offsets. Load the model with its tokenizer.json.")
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return self._known(tuple(found["input_ids"])), found["offset_mapping"]

    def check_fits(self, length: int, room: int = 0) -> None:
        if self.context is not None and length + room > self.context:
            more = f" and needs {room} more" if room else ""
            raise WorkbenchError(
                f"The prompt has {length} tokens{more}, but the model's context holds {self.context}. Shorten it."
            )

    def decode(self, ids: Sequence[int], *, special: bool = True) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        """Each token as the tokenizer decodes it alone. To show tokens, use `sequence_texts` or `token_labels`."""
        # Decoding after a letter keeps the leading space that SentencePiece drops at the start of a text.
        anchor = list(self._bare("a"))
        skip = len(self.decode(anchor))
        return [self.decode([*anchor, token])[skip:] for token in ids]

    def to_bytes(self, ids: Sequence[int]) -> list[bytes]:
        names = self.tokenizer.convert_ids_to_tokens(list(ids))
        return [token_bytes(name or "", text) for name, text in zip(names, self.token_texts(ids), strict=True)]

    def sequence_texts(self, ids: Sequence[int]) -> list[str]:
        """Consecutive tokens as text. A character that spans several is shown on the last of them."""
        return whole_characters(self.to_bytes(ids))

    def token_labels(self, ids: Sequence[int]) -> list[str]:
        r"""Unrelated tokens as text. Part of a character is shown as its bytes, such as \xe6."""
        return [each.decode(errors="backslashreplace") for each in self.to_bytes(ids)]

    @cached_property
    def word_boundaries(self) -> list[int]:
        """The tokens that end a word or number. One that starts with an accent or with part of a character does not."""
        firsts = [text[:1] or " " for text in self.token_texts(range(min(len(self.tokenizer), self.vocabulary)))]
        return [token for token, first in enumerate(firsts) if category(first)[0] not in "LNM" and first != PARTIAL]

    def _render(self, prompt: Prompt, may_think: bool = False) -> Rendered:
        if isinstance(prompt, str):
            return Rendered(prompt)
        return render_chat(self.tokenizer, prompt, self.template_args, may_think=may_think)

    def _encode(self, text: str, prompt: Prompt) -> tuple[int, ...]:
        ids = self._bare(text)
        if isinstance(prompt, str) and ids[: len(self.bos_ids)] != self.bos_ids:  # a template writes its own BOS
            ids = self.bos_ids + ids
        return self._known(ids)

    def _known(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        if max(ids, default=0) >= self.vocabulary:
            raise WorkbenchError(
                f"Token {max(ids)} is outside the model's vocabulary of {self.vocabulary}. Use its own tokenizer."
            )
        return ids

    def _bare(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
