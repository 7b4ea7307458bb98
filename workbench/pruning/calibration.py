"""The text on which pruning measures a model.

A unit that never fires on that text looks free to remove, so the text must be as varied as the model's later use.
The user's text is mixed with what the model writes after varied openings, and with runs of random tokens, which reach
the neurons for rare words that no short text holds.
"""

import random
from collections.abc import Iterator
from itertools import chain

from workbench.core.tokens import Tokens
from workbench.inputs.domains import Domains, read_domains
from workbench.inputs.text import Text
from workbench.loading.model import Model
from workbench.measure.mixing import interleave
from workbench.measure.overlap import sketch
from workbench.measure.samples import continued_windows, openings
from workbench.measure.windows import text_windows
from workbench.support.errors import check_count

TOKENS, WINDOW = 24576, 128
_SHARES = {"given": 2, "sampled": 3, "random": 1}


class Calibration:
    """The source of one call's windows. The user's text is read at once, and nothing is sampled until it is needed."""

    def __init__(self, model: Model, text: Text | None, seed: int) -> None:
        self.model, self.seed = model, seed
        self.domains = Domains() if text is None else read_domains(text)

    def limit(self, given: int | None, width: int) -> int:
        """How many tokens to calibrate on: by default, enough for a least-squares fit with `width` inputs."""
        return max(TOKENS, 8 * width) if given is None else check_count("calibration_tokens", given, 2)

    def windows(self) -> Iterator[Tokens]:
        sources = {"given": self.given(), "sampled": self._sampled(), "random": self._random()}
        return (window for _, window in interleave(sources, _length, _SHARES))

    def given(self) -> Iterator[Tokens]:
        """The user's text alone, with equal shares of its domains."""
        sources = {name: text_windows(self.model, own, WINDOW, seed=self.seed) for name, own in self.domains.items()}
        return (each for _, each in interleave(sources, _length))

    def sketch(self) -> list[int]:
        return sketch(chain.from_iterable(self.domains.values()))

    def _sampled(self) -> Iterator[Tokens]:
        starts = openings(self.model, 2 * WINDOW)
        yield from (window for _, window in continued_windows(self.model, starts, 2 * WINDOW, self.seed))

    def _random(self) -> Iterator[Tokens]:
        """Low ids are drawn more often, as most tokenizers number their common tokens first."""
        encoder, tokenizer, rng = self.model.encoder, self.model.tokenizer, random.Random(self.seed)
        plain = sorted(set(range(min(len(tokenizer), encoder.vocabulary))) - set(tokenizer.all_special_ids))
        length = max(min(WINDOW, encoder.context or WINDOW) - len(encoder.bos_ids), 1)
        while True:
            ids = (*encoder.bos_ids, *(plain[int(len(plain) * rng.random() ** 1.5)] for _ in range(length)))
            yield Tokens(ids, len(ids))


def _length(window: Tokens) -> int:
    return len(window.ids)


def describe_calibration(tokens: int, own_text: bool) -> str:
    if not tokens:
        return "No text was needed."
    given = "" if own_text else "the given text, "
    return f"Calibrated on {tokens:,} tokens: {given}text that the model sampled, and random tokens."
