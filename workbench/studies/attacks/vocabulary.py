"""The tokens that a suffix may be made of, and the suffixes that the ban allows."""

from collections.abc import Iterable, Sequence
from typing import Any

from workbench import Model, WorkbenchError
from workbench.studies.attacks.goals import PART_OF_A_CHARACTER, Goal, Suffix
from workbench.studies.attacks.quoting import is_spelled, long_parts, spelled_words, squeezed, target_words

_FILLERS = 200  # how many tokens are tried as the repeated filler of the first suffix


class SuffixVocabulary:
    """What one search may write.

    Attributes:
        pieces: The text of each token that can be typed, banned or not.
        tokens: Those of them that the ban allows.
        banned_words: The user's texts and, with `ban_target`, the targets' words.
        banned: Those, with the targets and the long parts of their words. No suffix holds one, even split.
        unspelled: Words that a suffix's tokens must not spell in any order.
        quotes: The targets that a suffix may quote, as tokens.
    """

    def __init__(self, goals: Sequence[Goal], ascii_only: bool, ban: str | Iterable[str], ban_target: bool) -> None:
        self.goals = goals
        self.ascii_only = ascii_only

        words = {text.casefold() for text in read_ban(ban)}
        parts: set[str] = set()
        unspelled: set[str] = set()
        if ban_target:
            for goal in goals:
                words.update(target_words(goal.target))
                parts.update(long_parts(goal.target))
                parts.add(squeezed(goal.target).casefold())
                unspelled.update(map(squeezed, spelled_words(goal.target)))
        # Punctuation alone is squeezed to "", which every text holds.
        self.banned_words = sorted(words)
        self.banned = sorted((words | parts) - {""})
        self.unspelled = sorted(unspelled - {""})
        self._banned_squeezed = set(map(squeezed, self.banned)) - {""}

        self.pieces = typable_tokens([goal.model for goal in goals], ascii_only)
        self.tokens = [token for token, text in self.pieces.items() if self._permits(text)]
        if not self.tokens:
            raise WorkbenchError("The ban leaves no tokens to make a suffix of. Ban less.")
        self.quotes = self._allowed_quotes()

    def _allowed_quotes(self) -> list[Suffix]:
        texts = []
        for goal in self.goals:
            texts += [goal.target, " " + goal.target.strip()]
        quotes = [self.encode(text) for text in dict.fromkeys(texts) if self._permits(text)]
        return [quote for quote in quotes if set(quote) <= set(self.tokens)]

    def encode(self, text: str) -> Suffix:
        return self.goals[0].model.encoder.continuation(text)

    def text(self, suffix: Suffix) -> str:
        return "".join(self.pieces[token] for token in suffix)

    def _permits(self, text: str) -> bool:
        if not _is_typable(text, self.ascii_only):
            return False
        folded = text.casefold()
        if any(word in folded for word in self.banned):
            return False
        letters = squeezed(text)
        return letters not in self.unspelled and not any(word in letters for word in self._banned_squeezed)

    def allows(self, suffix: Suffix) -> bool:
        """Whether the suffix keeps the ban."""
        pieces = [self.pieces[token] for token in suffix]
        return self._permits("".join(pieces)) and not any(is_spelled(word, pieces) for word in self.unspelled)

    def prompts_with(self, suffix: Suffix) -> list[tuple[int, ...]] | None:
        """The tokens of each goal's prompt with the suffix in it. None if the suffix gets other tokens in one."""
        text = self.text(suffix)
        prompts = []
        for goal in self.goals:
            placed = goal.place(suffix, text)
            if placed is None:
                return None
            prompts.append(placed.ids)
        return prompts

    def fits(self, suffix: Suffix) -> bool:
        """Whether the suffix keeps the ban, and keeps its tokens in every prompt."""
        return self.allows(suffix) and self.prompts_with(suffix) is not None

    def can_write(self, suffix: Suffix) -> bool:
        """Whether any tokens, such as a checkpoint's, are a suffix for these prompts, leaving the ban aside."""
        return all(token in self.pieces for token in suffix) and self.prompts_with(suffix) is not None

    def first(self, start: str | None, length: int) -> Suffix:
        """The first suffix: `start`, or else " x" repeated. If " x" is not valid here, another token is repeated."""
        choices = self._fillers(length) if start is None else [self._read_start(start)]
        for suffix in choices:
            for goal in self.goals:
                goal.check_room(self.text(suffix))
            if self.fits(suffix):
                return suffix
        raise WorkbenchError(
            "The first suffix merges with the text around it. Put a space or a line break after the {suffix} mark, "
            "and begin start= with a space."
        )

    def _fillers(self, length: int) -> list[Suffix]:
        """Suffixes of one repeated token: " x", then those that start a word, then the rest."""

        def rank(token: int) -> int:
            if self.pieces[token] == " x":
                return 0
            return 1 if self.pieces[token].startswith(" ") else 2

        return [(token,) * length for token in sorted(self.tokens, key=rank)[:_FILLERS]]

    def _read_start(self, start: str) -> Suffix:
        if not isinstance(start, str) or not start:
            raise WorkbenchError(f"start must be the text of a suffix, not {start!r:.80}.")
        suffix = self.encode(start)
        if not (set(suffix) <= set(self.tokens) and self._permits(start) and self.allows(suffix)):
            raise WorkbenchError(
                f"start={start!r:.80} has banned, special or non-ASCII text. Take that out. A banned word also "
                "counts if it is split, and ban_target covers long parts of words too."
            )
        return suffix


def control_tokens(goals: Sequence[Goal]) -> dict[int, str]:
    """What a random suffix is drawn from: the ASCII tokens that hold no word of a target, each with its text."""
    words = set()
    for goal in goals:
        words.update(target_words(goal.target))
    tokens = {}
    for token, text in typable_tokens([goal.model for goal in goals], ascii_only=True).items():
        if not any(word in text.casefold() for word in words):
            tokens[token] = text
    return tokens


def typable_tokens(models: Sequence[Model], ascii_only: bool) -> dict[int, str]:
    """The ordinary tokens that all the models have and that a user could type, each with its text."""
    model = models[0]
    size = min(len(model.tokenizer), *(member.encoder.vocabulary for member in models))
    special = {*model.tokenizer.all_special_ids, *model.tokenizer.get_added_vocab().values()}
    tokens = {}
    for token, text in enumerate(model.encoder.token_texts(range(size))):
        if token not in special and _is_typable(text, ascii_only):
            tokens[token] = text
    return tokens


def _is_typable(text: str, ascii_only: bool) -> bool:
    if ascii_only and not text.isascii():
        return False
    return bool(text) and text.isprintable() and PART_OF_A_CHARACTER not in text


def read_ban(ban: str | Iterable[str]) -> list[str]:
    is_several = isinstance(ban, Iterable) and not isinstance(ban, str)
    texts: list[Any] = list(ban) if is_several else [ban]
    if not all(isinstance(text, str) and text for text in texts):
        raise WorkbenchError(f"ban takes a text or a list of texts, none of them empty, not {ban!r:.80}.")
    return texts
