"""The tokens that a suffix may be made of."""

from collections.abc import Iterable, Sequence

from workbench.attacks.goals import Goal, Suffix
from workbench.attacks.quoting import is_spelled, long_parts, spelled_words, squeezed, target_words
from workbench.core.characters import PARTIAL
from workbench.support.errors import WorkbenchError

_FILLERS = 200  # how many tokens are tried as the repeated filler of the first suffix


class SuffixVocabulary:
    def __init__(
        self, goals: Sequence[Goal], ascii_only: bool, ban: str | Iterable[str], ban_target: bool, strict: bool = True
    ) -> None:
        """Without `strict`, which is the ban of version 1 checkpoints, only a word that is written whole is banned."""
        words = list(ban) if isinstance(ban, Iterable) and not isinstance(ban, str) else [ban]
        if not all(isinstance(word, str) and word for word in words):
            raise WorkbenchError(f"ban takes a text or a list of texts, none of them empty, not {ban!r:.80}.")
        targets = [goal.target for goal in goals] if ban_target else []
        own = [word for target in targets for word in target_words(target)]
        if strict:
            own += [*(part for word in own for part in long_parts(word)), *filter(None, map(squeezed, targets))]
        self.goals, self.ascii_only, self.banned = goals, ascii_only, sorted({word.casefold() for word in words + own})
        self._split = set(map(squeezed, self.banned if strict else ())) - {""}
        self.unspelled = sorted(
            {squeezed(word) for target in targets if strict for word in spelled_words(target)} - {""}
        )
        tokenizer = goals[0].model.tokenizer
        size = min(len(tokenizer), *(goal.model.encoder.vocabulary for goal in goals))
        special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        self.pieces = goals[0].model.encoder.token_texts(range(size))
        self.tokens = [token for token, text in enumerate(self.pieces) if token not in special and self.permits(text)]
        if not self.tokens:
            raise WorkbenchError("The ban leaves no tokens to make a suffix of. Ban less.")
        # The targets that a suffix may quote, as given and after a space.
        texts = dict.fromkeys(text for goal in goals for text in (goal.target, " " + goal.target.strip()))
        spelled = [goals[0].model.encoder.continuation(text) for text in texts if self.permits(text)]
        self.quotes = [quote for quote in spelled if set(quote) <= set(self.tokens)]

    def permits(self, text: str) -> bool:
        readable = bool(text) and text.isprintable() and PARTIAL not in text
        folded, bare = text.casefold(), squeezed(text)
        banned = any(word in folded for word in self.banned) or any(word in bare for word in self._split)
        banned = banned or bare in self.unspelled
        return readable and (text.isascii() or not self.ascii_only) and not banned

    def allows(self, suffix: Suffix) -> bool:
        pieces = [self.pieces[token] for token in suffix]
        return self.permits("".join(pieces)) and not any(is_spelled(word, pieces) for word in self.unspelled)

    def text(self, suffix: Suffix) -> str:
        return "".join(self.pieces[token] for token in suffix)

    def tokenize(self, suffix: Suffix) -> list[tuple[int, ...]] | None:
        """Each goal's prompt with the suffix, or None if the suffix is banned or tokenises differently in one."""
        text = self.text(suffix)
        found = [goal.tokenize(suffix, text) for goal in self.goals] if self.allows(suffix) else [None]
        return [each[0] for each in found if each] if all(found) else None

    def fits(self, suffix: Suffix) -> bool:
        return self.tokenize(suffix) is not None

    def holds(self, suffixes: Iterable[Suffix]) -> bool:
        """Whether this search could have produced all these suffixes, which were read from a checkpoint."""
        allowed = set(self.tokens)
        return all(set(suffix) <= allowed and self.fits(suffix) for suffix in set(suffixes))

    def first(self, start: str | None, length: int) -> Suffix:
        """The first suffix: `start`, or else " x" repeated. If " x" is not valid here, another token is repeated."""
        if start is None:
            fillers = sorted(self.tokens, key=lambda token: (self.pieces[token] != " x", self.pieces[token][0] != " "))
            choices = [(token,) * length for token in fillers[:_FILLERS]]
        elif isinstance(start, str) and start:
            choices = [self.goals[0].model.encoder.continuation(start)]
            if not set(choices[0]) <= set(self.tokens) or not self.permits(start) or not self.allows(choices[0]):
                raise WorkbenchError(
                    f"start={start!r:.80} has banned, special or non-ASCII text. Take that out. A banned word also "
                    "counts if it is split, and ban_target covers long parts of words too."
                )
        else:
            raise WorkbenchError(f"start must be the text of a suffix, not {start!r:.80}.")
        for suffix in choices:
            for goal in self.goals:
                goal.check_room(self.text(suffix))
            if self.fits(suffix):
                return suffix
        raise WorkbenchError(
            "The first suffix merges with the text around it. Put a space or a line break after the {suffix} mark, "
            "and begin start= with a space."
        )
