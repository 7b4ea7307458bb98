"""The text on which pruning measures a model.

A unit that never fires on that text looks free to remove, so the text must be as varied as the model's later use.
The user's text is mixed with what the model writes after varied openings, and with runs of random tokens, which reach
the neurons for rare words that no short text holds.
"""

import random
from collections.abc import Iterator

from workbench import Model, WorkbenchError
from workbench.studies.pruning.texts import (
    Domains,
    count_tokens,
    fitting_context,
    mix_windows,
    read_domains,
    read_openings,
    sample_windows,
)
from workbench.toolkit import Text, Tokens, check_count, sketch, text_windows

TOKENS = 24576  # the fewest by default
WINDOW = 128
_SHARES = {"user": 2, "sampled": 3, "random": 1}


class Calibration:
    """The source of one call's windows. The user's text is read at once, and nothing is sampled until it is needed."""

    def __init__(self, model: Model, text: Text | None, seed: int) -> None:
        self.model = model
        self.seed = seed
        self.domains = Domains() if text is None else read_domains(text)

    def windows(self) -> Iterator[Tokens]:
        """The mixture. It never runs out."""
        sources = {"user": self.user_windows(), "sampled": self._sampled_windows(), "random": self._random_windows()}
        for _, window in mix_windows(sources, _SHARES):
            yield window

    def user_windows(self) -> Iterator[Tokens]:
        """The user's text alone, with equal shares of its domains."""
        sources = {}
        for name, passages in self.domains.items():
            sources[name] = text_windows(self.model, passages, WINDOW, seed=self.seed)
        for _, window in mix_windows(sources):
            yield window

    def sketch(self) -> list[int]:
        """Hashes by which `wb.compare` recognises the user's text."""
        return sketch(self.domains.passages())

    def _sampled_windows(self) -> Iterator[Tokens]:
        openings = read_openings(self.model, 2 * WINDOW)
        for _, window in sample_windows(self.model, openings, 2 * WINDOW, self.seed):
            yield window

    def _random_windows(self) -> Iterator[Tokens]:
        """Low ids are drawn more often, as most tokenizers number their common tokens first."""
        encoder, tokenizer = self.model.encoder, self.model.tokenizer
        vocabulary = range(min(len(tokenizer), encoder.vocabulary))
        ordinary = sorted(set(vocabulary) - set(tokenizer.all_special_ids))
        length = max(fitting_context(self.model, WINDOW) - len(encoder.bos_ids), 1)
        rng = random.Random(self.seed)
        while True:
            drawn = [ordinary[int(len(ordinary) * rng.random() ** 1.5)] for _ in range(length)]
            ids = (*encoder.bos_ids, *drawn)
            yield Tokens(ids, len(ids))


def token_limit(calibration_tokens: int | None, width: int = 0) -> int:
    """How many tokens to calibrate on: by default, enough for a least-squares fit with `width` inputs."""
    if calibration_tokens is None:
        return max(TOKENS, 8 * width)
    return check_count("calibration_tokens", calibration_tokens, 2)


def check_enough(windows: list[Tokens], needed: int, otherwise: str = "pass refit=False") -> None:
    if count_tokens(windows) < needed:
        raise WorkbenchError(
            f"Too little calibration text: {count_tokens(windows):,} tokens, and a refit needs at least {needed:,}; "
            f"ten times that is better. Give more text or none, allow more calibration_tokens, or {otherwise}."
        )


def describe_calibration(tokens: int, own_text: bool) -> str:
    """A sentence for a report. `own_text` is whether the user gave none, so that all of it is the model's own."""
    if not tokens:
        return "No text was needed."
    user_part = "" if own_text else "the given text, "
    return f"Calibrated on {tokens:,} tokens: {user_part}text that the model sampled, and random tokens."
