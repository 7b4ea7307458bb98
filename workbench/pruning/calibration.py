"""The text on which pruning measures a model.

A unit that never fires on that text looks free to remove, so the text must be as varied as the model's later use.
Recipe 2 mixes the user's text with what the model writes after varied openings, and with runs of random tokens, which
reach the neurons for rare words that no short text holds. Recipe 1 takes the user's text alone, or unprompted samples.
"""

import random
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from workbench.core.tokens import Tokens
from workbench.inputs.domains import Domains, pooled, read_domains
from workbench.inputs.text import Text
from workbench.loading.model import Model
from workbench.measure.mixing import interleave
from workbench.measure.overlap import sketch
from workbench.measure.samples import continued_windows, openings
from workbench.measure.windows import text_windows
from workbench.support.errors import WorkbenchError, check_count

Recipe = Literal[1, 2]
TOKENS, WINDOW = {1: 16384, 2: 24576}, {1: 512, 2: 128}  # by recipe
_SHARES = {"given": 2, "sampled": 3, "random": 1}


def check_recipe(recipe: object) -> None:
    if isinstance(recipe, bool) or recipe not in (1, 2):
        raise WorkbenchError(f"recipe must be 2, or 1 to repeat a result of an earlier release, not {recipe!r}.")


class Calibration:
    """The source of one call's windows. The user's text is read at once, and nothing is sampled until it is needed."""

    def __init__(self, model: Model, text: Text | None, seed: int, recipe: Recipe) -> None:
        check_recipe(recipe)
        self.model, self.seed, self.recipe = model, seed, recipe
        self.domains = Domains() if text is None else pooled(text) if recipe == 1 else read_domains(text)

    def limit(self, given: int | None, width: int) -> int:
        """How many tokens to calibrate on: by default, enough for a least-squares fit with `width` inputs."""
        return max(TOKENS[self.recipe], 8 * width) if given is None else check_count("calibration_tokens", given, 2)

    def windows(self) -> Iterator[Tokens]:
        if self.recipe == 1:
            return self.given() if self.domains else text_windows(self.model, None, WINDOW[1], seed=self.seed)
        sources = {"given": self.given(), "sampled": self._sampled(), "random": self._random()}
        return (window for _, window in interleave(sources, _length, _SHARES))

    def given(self) -> Iterator[Tokens]:
        """The user's text alone, with equal shares of its domains."""
        window, seed = WINDOW[self.recipe], self.seed
        sources = {name: text_windows(self.model, own, window, seed=seed) for name, own in self.domains.items()}
        return (each for _, each in interleave(sources, _length))

    def sketch(self) -> list[int]:
        return sketch(chain.from_iterable(self.domains.values()))

    def _sampled(self) -> Iterator[Tokens]:
        starts = openings(self.model, 2 * WINDOW[2])
        yield from (window for _, window in continued_windows(self.model, starts, 2 * WINDOW[2], self.seed))

    def _random(self) -> Iterator[Tokens]:
        """Low ids are drawn more often, as most tokenizers number their common tokens first."""
        encoder, tokenizer, rng = self.model.encoder, self.model.tokenizer, random.Random(self.seed)
        plain = sorted(set(range(min(len(tokenizer), encoder.vocabulary))) - set(tokenizer.all_special_ids))
        length = max(min(WINDOW[2], encoder.context or WINDOW[2]) - len(encoder.bos_ids), 1)
        while True:
            ids = (*encoder.bos_ids, *(plain[int(len(plain) * rng.random() ** 1.5)] for _ in range(length)))
            yield Tokens(ids, len(ids))


def _length(window: Tokens) -> int:
    return len(window.ids)


def describe_calibration(tokens: int, own_text: bool, recipe: int) -> str:
    origin = "that the model sampled" if own_text else "of the given text"
    if recipe == 2:
        origin = ("" if own_text else "the given text, ") + "text that the model sampled, and random tokens"
    return f"Calibrated on {tokens:,} tokens{':' * (recipe == 2)} {origin}." if tokens else "No text was needed."
