"""Prompts, answers and text as token ids, and token ids as text."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any
from unicodedata import category

from transformers.convert_slow_tokenizer import bytes_to_unicode

from workbench.cases.case import Case, Prompt, check_prompt
from workbench.cases.spacing import spaced
from workbench.model.templates import Rendered, render_chat, turn_end
from workbench.running.packing import Tokens
from workbench.support.errors import WorkbenchError

PARTIAL = "\ufffd"  # what a tokenizer decodes part of a character to
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_LONG, _PIECE, _MARGIN = 100_000, 20_000, 1_000  # characters; a long passage is tokenised a piece at a time

Ids = tuple[int, ...]
Located = tuple[int, int, int]  # a token's id, and the characters at which it starts and ends


class Encoder:
    """`model.encoder`. It never changes the tokenizer's settings."""

    def __init__(self, tokenizer: Any, context: int | None, vocabulary: int) -> None:
        self.tokenizer = tokenizer
        self.context = context  # the most tokens that the model takes
        self.vocabulary = vocabulary  # the size of the model's embedding
        self.template_args: Mapping[str, Any] = {}
        self._turn_ends: dict[str, int | None] = {}  # by template
        # What the tokenizer puts before a text: a BOS, or nothing. An EOS after it would end the prompt.
        self.bos_ids: Ids = ()
        plain, marked = self._bare("a"), tuple(tokenizer.encode("a"))
        if plain and plain[0] in marked:
            self.bos_ids = marked[: marked.index(plain[0])]

    def prompt(self, prompt: Prompt, room: int = 0) -> Tokens:
        """A prompt, which must leave `room` tokens of the context free."""
        prompt = check_prompt(prompt)
        ids = self._encode(self._render(prompt, may_think=True).text, add_bos=isinstance(prompt, str))
        if not ids:
            raise WorkbenchError(f"The prompt {prompt!r:.80} has no tokens. Give some text for the model to continue.")
        self.check_fits(len(ids), room)
        return Tokens(ids, len(ids))

    def with_answers(self, case: Case, prompt: Prompt) -> tuple[Ids, list[Ids]]:
        """The prompt's tokens, and those of the prompt with each answer after it, right ones first."""
        answers = case.rights + case.wrongs
        if not prompt:  # the answers are whole sentences
            return (self.start_id,), [self._known((self.start_id, *self._bare(answer))) for answer in answers]
        text, gap = self._render(prompt)
        if gap is not None:  # the answer starts a reply, after the spaces that the template writes there
            answers = [gap + (answer if case.verbatim else answer.lstrip(" ")) for answer in answers]
        elif not case.verbatim:
            answers = [spaced(text, answer) for answer in answers]
        add_bos = isinstance(prompt, str)  # a template writes its own
        prompt_ids = self._encode(text, add_bos)
        joined = [self._encode(text + answer, add_bos) for answer in answers]

        keeps_prompt = [ids[: len(prompt_ids)] == prompt_ids for ids in joined]
        if case.verbatim and len(answers) > 2 and any(keeps_prompt) and not text[-1].isspace():
            # After "16", the answer "00" must not become the token "1600" and compete with "16" itself.
            for index, answer in enumerate(answers):
                if not keeps_prompt[index]:
                    joined[index] = prompt_ids + self.continuation(answer)
        return prompt_ids, joined

    @property
    def start_id(self) -> int:
        """The token that begins a document, even if the tokenizer does not add it."""
        candidates = (*self.bos_ids, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, 0)
        return next(token for token in candidates if token is not None)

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

    def continuation(self, text: str) -> Ids:
        """Tokens that spell the text after other text, without the space that SentencePiece puts before a start."""
        for anchor in ("\n", "0"):
            before, ids = self._bare(anchor), self._bare(anchor + text)
            if before and ids[: len(before)] == before and len(ids) > len(before):
                return self._known(ids[len(before) :])
        return self._known(self._bare(text))

    def text(self, passage: str) -> Iterator[int]:
        """A passage's tokens, without a BOS. Those of a long one are made as they are asked for."""
        if len(passage) <= _LONG or not getattr(self.tokenizer, "is_fast", False):
            return iter(self._encode(passage, add_bos=True)[len(self.bos_ids) :])
        tokens = (token for token, _, _ in self.located(passage))
        starts_with_bos = self._bare(passage[:_MARGIN])[: len(self.bos_ids)] == self.bos_ids
        return islice(tokens, len(self.bos_ids), None) if starts_with_bos else tokens

    def located(self, text: str) -> Iterator[Located]:
        """Each piece is tokenised with a margin on both sides, so the tokens are those of the whole text."""
        for start in range(0, len(text), _PIECE):
            for token, first, end in self.located_between(text, max(start - _MARGIN, 0), start + _PIECE + _MARGIN):
                if start < max(end, 1) <= start + _PIECE:  # a token belongs to the piece in which it ends
                    yield token, first, end

    def located_between(self, text: str, start: int, end: int) -> list[Located]:
        """A token starts where the one before it ended, unless they share a character."""
        ids, offsets = self.with_offsets(text[start:end])
        located, previous_end = [], 0
        for token, (first, last) in zip(ids, offsets, strict=True):
            located.append((token, start + min(first, previous_end), start + last))
            previous_end = last
        return located

    def with_offsets(self, text: str) -> tuple[Ids, list[tuple[int, int]]]:
        """A text's tokens without a BOS, and the characters of each. Some tokenizers leave a leading space out."""
        if not getattr(self.tokenizer, "is_fast", False):
            raise WorkbenchError("This needs character offsets. Load the model with its tokenizer.json.")
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return self._known(tuple(encoded["input_ids"])), encoded["offset_mapping"]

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
        anchor_length = len(self.decode(anchor))
        return [self.decode([*anchor, token])[anchor_length:] for token in ids]

    def to_bytes(self, ids: Sequence[int]) -> list[bytes]:
        """Tokens are bytes, and one character can span several of them."""
        names = self.tokenizer.convert_ids_to_tokens(list(ids))
        return [token_bytes(name or "", text) for name, text in zip(names, self.token_texts(ids), strict=True)]

    def sequence_texts(self, ids: Sequence[int]) -> list[str]:
        """Consecutive tokens as text. A character that spans several is shown on the last of them."""
        return whole_characters(self.to_bytes(ids))

    def token_labels(self, ids: Sequence[int]) -> list[str]:
        r"""Unrelated tokens as text. Part of a character is shown as its bytes, such as \xe6."""
        return [content.decode(errors="backslashreplace") for content in self.to_bytes(ids)]

    @cached_property
    def word_boundaries(self) -> list[int]:
        """The tokens that end a word or number. One that starts with an accent or with part of a character does not."""
        boundaries = []
        for token, text in enumerate(self.token_texts(range(min(len(self.tokenizer), self.vocabulary)))):
            first = text[:1] or " "
            is_in_word = category(first)[0] in "LNM"  # Unicode's letters, numbers and marks
            if not is_in_word and first != PARTIAL:
                boundaries.append(token)
        return boundaries

    def _render(self, prompt: Prompt, may_think: bool = False) -> Rendered:
        if isinstance(prompt, str):
            return Rendered(prompt)
        return render_chat(self.tokenizer, prompt, self.template_args, may_think=may_think)

    def _encode(self, text: str, add_bos: bool) -> Ids:
        ids = self._bare(text)
        if add_bos and ids[: len(self.bos_ids)] != self.bos_ids:
            ids = self.bos_ids + ids
        return self._known(ids)

    def _known(self, ids: Ids) -> Ids:
        if max(ids, default=0) >= self.vocabulary:
            raise WorkbenchError(
                f"Token {max(ids)} is outside the model's vocabulary of {self.vocabulary}. Use its own tokenizer."
            )
        return ids

    def _bare(self, text: str) -> Ids:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def token_bytes(name: str, decoded: str) -> bytes:
    """From a token's name in the vocabulary, in SentencePiece's or GPT-2's notation, and what it decodes to."""
    if PARTIAL in decoded:
        byte = re.fullmatch("<0x([0-9A-F]{2})>", name)
        if byte:
            return bytes.fromhex(byte[1])
        if all(letter in _BYTE_OF for letter in name):
            return bytes(_BYTE_OF[letter] for letter in name)
    return decoded.encode()


def whole_characters(tokens: Iterable[bytes]) -> list[str]:
    """Consecutive tokens as text. A character goes to the token that completes it, and stray bytes are left out."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    return [decoder.decode(token) for token in tokens]


def ends_mid_character(content: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(content)
    pending, _ = decoder.getstate()
    return bool(pending)
