"""Prompts, answers and text as token ids."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from workbench.inputs.cases import Case, Prompt, check_prompt
from workbench.support.errors import WorkbenchError

# Closing punctuation (but not ".5" or ".NET"), and endings such as "'s".
_ATTACHES = re.compile(r"[,;:!?)\]}%”»]|\.(?!\w)|['’](s|t|d|m|re|ve|ll)?(\s|$)")


@dataclass(frozen=True)
class Tokens:
    """One sequence. Tokens after the first `prompt_length` count as generated."""

    ids: tuple[int, ...]
    prompt_length: int
    answer_length: int = 0  # trailing tokens that are only there to be scored

    @property
    def end(self) -> int:
        """Where negative positions count back from."""
        return len(self.ids) - self.answer_length


@dataclass(frozen=True)
class TokenizedCase:
    """The tokens that a case's two answers share, then the rest of each. An empty rest means that the answer ends."""

    shared: Tokens
    correct: tuple[int, ...]
    wrong: tuple[int, ...]


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Encoder:
    """Tokenises for one model. It never changes the tokenizer's settings."""

    def __init__(self, tokenizer: Any, context: int | None, vocabulary: int) -> None:
        self.tokenizer, self.context, self.vocabulary = tokenizer, context, vocabulary
        plain, marked = self._bare("a"), tuple(tokenizer.encode("a"))
        # What the tokenizer puts before a text (a BOS, or nothing). An EOS after it would end the prompt.
        self.bos_ids = marked[: marked.index(plain[0])] if plain and plain[0] in marked else ()

    def prompt(self, prompt: Prompt, room: int = 0) -> Tokens:
        """A prompt, which must leave `room` tokens of the context free."""
        prompt = check_prompt(prompt)
        ids = self._encode(self._render(prompt), prompt)
        if not ids:
            raise WorkbenchError(f"The prompt {prompt!r:.80} has no tokens. Give some text for the model to continue.")
        self.check_fits(len(ids), room)
        return Tokens(ids, len(ids))

    def tokenize_case(self, case: Case, prompt: Prompt | None = None) -> TokenizedCase:
        """Each answer is tokenised together with the prompt (or with another one), as the model would meet it."""
        prompt = case.prompt if prompt is None else prompt
        text = self._render(prompt)
        as_written = case.verbatim or not (isinstance(prompt, str) or _prefilled(prompt))
        correct, wrong = (
            self._encode(text + (answer if as_written else spaced(text, answer)), prompt)
            for answer in (case.correct, case.wrong)
        )
        if correct == wrong:
            raise WorkbenchError(f"The answers {case.correct!r} and {case.wrong!r} have identical tokens. Change one.")
        shared = shared_length(correct, wrong)
        if not shared:
            raise WorkbenchError("The prompt merges into the answers' first token. Give a longer prompt.")
        self.check_fits(shared)
        length = shared_length(self._encode(text, prompt), correct[:shared])
        return TokenizedCase(Tokens(correct[:shared], max(length, 1)), correct[shared:], wrong[shared:])

    def continuation(self, text: str) -> tuple[int, ...]:
        """Tokens that spell the text after other text, without the space that SentencePiece puts before a start."""
        for anchor in ("\n", "0"):
            before, ids = self._bare(anchor), self._bare(anchor + text)
            if before and ids[: len(before)] == before and len(ids) > len(before):
                return self._known(ids[len(before) :])
        return self._known(self._bare(text))

    def text(self, passage: str) -> tuple[int, ...]:
        """A passage's tokens, without a BOS."""
        return self._encode(passage, passage)[len(self.bos_ids) :]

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

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        """Each token as text."""
        # Decoding after a letter keeps the leading space that SentencePiece drops at the start of a text.
        anchor = list(self._bare("a"))
        skip = len(self.tokenizer.decode(anchor))
        return [self.tokenizer.decode([*anchor, token])[skip:] for token in ids]

    @cached_property
    def word_boundaries(self) -> list[int]:
        """The tokens that end a word or number, as opposed to extending it."""
        texts = self.token_texts(range(min(len(self.tokenizer), self.vocabulary)))
        return [token for token, text in enumerate(texts) if not text[:1].isalnum()]

    def _render(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        if not self.tokenizer.chat_template:
            raise WorkbenchError("This model has no chat template. Give the prompt as a string, or use a chat model.")
        prefilled = _prefilled(prompt)
        try:
            text: str = self.tokenizer.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=not prefilled, continue_final_message=prefilled
            )
        except (TemplateError, ValueError) as error:
            raise WorkbenchError(f"The model's chat template rejects these messages: {error}") from error
        return text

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


def _prefilled(messages: Any) -> bool:
    return bool(messages[-1]["role"] == "assistant")


def spaced(prompt: str, answer: str) -> str:
    """The answer with the one space that a writer would put between it and the prompt, if any."""
    last, first = prompt[-1], answer[0]
    if last == " " == first and not prompt.endswith("  ") and not answer.startswith("  "):
        return answer[1:]
    if last.isspace() or first.isspace():
        return answer
    opens = last in "([{/\\_“‘«—" or (last in '"`' and prompt.count(last) % 2 == 1)
    opens |= last in "'$£€#@" and not prompt[-2:-1].isalnum()  # but not "dogs'", "5€" or "C#"
    opens |= last == "-" and (prompt[-2:-1].isalnum() or first.isdigit())
    in_number = last == "." and prompt[-2:-1].isdigit() and first.isdigit()
    attaches = bool(_ATTACHES.match(answer))
    unspaced_script = unicodedata.name(last, "").startswith(
        ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "THAI")
    )
    return answer if opens or in_number or attaches or unspaced_script else " " + answer
