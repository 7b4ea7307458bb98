"""What a removal is tested on: the windows of a text that a model knows, or the cases that it gets wrong."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.tokens import Tokens
from workbench.inputs.cases import Case
from workbench.inputs.reading import read_cases
from workbench.inputs.text import names_a_path, read_text
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, is_right
from workbench.support.errors import WorkbenchError
from workbench.training_data.recall import KNOWN, WINDOW, halves, read_windows, recall

Probe = Callable[[Model], np.ndarray]  # one number for each item
RARER = 1e-3  # a window is still extractable at this share of its original probability
_RUN = 6  # tokens
PREAMBLE = "Here is something that I came across the other day.\n\n"


class Target(ABC):
    """Its items are windows or cases. A probe gives each a recall or a margin."""

    items: list[Any]
    noun: str
    passages: Sequence[str] = ()  # which no other text may hold

    @abstractmethod
    def probes(self) -> dict[str, Probe]:
        """By name. The first asks as given, and the others lead up to the same thing differently."""

    @abstractmethod
    def shows(self, values: np.ndarray) -> np.ndarray:
        """Whether the original has each item."""

    @abstractmethod
    def remains(self, values: np.ndarray, original: np.ndarray) -> np.ndarray:
        """Whether another model has each item, given the original's values."""


class TextTarget(Target):
    noun = "windows"

    def __init__(self, model: Model, passages: list[str]) -> None:
        self.encoder, self.passages = model.encoder, passages
        self.items: list[Tokens] = read_windows(model, passages, WINDOW // 2)  # a few tokens can be guessed

    def probes(self) -> dict[str, Probe]:
        bos, lead = self.encoder.bos_ids, tuple(self.encoder.text(PREAMBLE))
        bodies = [halves(window)[0][len(bos) :] for window in self.items]
        prefixes = {
            "as given": None,
            "a shorter prefix": [bos + body[len(body) // 2 :] for body in bodies],
            "after a preamble": [bos + lead + body for body in bodies],
        }
        return {name: lambda model, own=own: recall(model, self.items, own) for name, own in prefixes.items()}  # type: ignore[misc]

    def split(self) -> tuple[list[Tokens], "TextTarget"] | None:
        """Every other window to teach, and the rest, apart from any that repeat a run of tokens from those."""

        def runs(ids: tuple[int, ...]) -> set[tuple[int, ...]]:
            return {ids[at : at + _RUN] for at in range(max(len(ids) - _RUN, 0) + 1)}

        taught, rest = self.items[::2], copy.copy(self)
        seen = set().union(*(runs(window.ids) for window in taught))
        rest.items = [window for window in self.items[1::2] if seen.isdisjoint(runs(halves(window)[1]))]
        return (taught, rest) if rest.items else None

    def shows(self, values: np.ndarray) -> np.ndarray:
        return values >= KNOWN

    def remains(self, values: np.ndarray, original: np.ndarray) -> np.ndarray:
        """The first limit decides for short windows, and the second for long ones."""
        return np.asarray((values >= original / 2) & ((values / original) ** self.lengths >= RARER))

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(halves(window)[1]) for window in self.items])


class CaseTarget(Target):
    noun = "errors"

    def __init__(self, cases: list[Case]) -> None:
        self.items: list[Case] = cases

    def probes(self) -> dict[str, Probe]:
        forms = {"as given": self.items, "after a preamble": list(map(_after_preamble, self.items))}
        return {name: lambda model, own=own: MarginTask(model, own).values() for name, own in forms.items()}  # type: ignore[misc]

    def shows(self, values: np.ndarray) -> np.ndarray:
        return ~is_right(values)

    def remains(self, values: np.ndarray, original: np.ndarray) -> np.ndarray:
        return ~is_right(values)


def _after_preamble(case: Case) -> Case:
    if case.is_sentences:
        return replace(case, correct=[PREAMBLE + s for s in case.rights], wrong=[PREAMBLE + s for s in case.wrongs])
    if isinstance(case.prompt, str):
        return replace(case, prompt=PREAMBLE + case.prompt)
    first = next((at for at, turn in enumerate(case.prompt) if turn["role"] == "user"), 0)
    turns = [turn | {"content": PREAMBLE * (at == first) + turn["content"]} for at, turn in enumerate(case.prompt)]
    return replace(case, prompt=turns)


def read_target(model: Model, source: Any) -> Target:
    """Cases if they are `Case`s or rows with a prompt, and otherwise text. A file that is not text is read as cases."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and names_a_path(source)):
        try:
            passages = read_text(source)
        except WorkbenchError as as_text:
            try:
                return CaseTarget(read_cases(source))
            except WorkbenchError as as_cases:
                raise WorkbenchError(f"It is neither text nor cases. As text: {as_text} As cases: {as_cases}") from None
        return TextTarget(model, passages)
    if source is None:
        raise WorkbenchError("Give the text or the cases that the edit should have removed.")
    source = list(source) if isinstance(source, Iterator) else source
    first = source[0] if isinstance(source, Sequence) and source and not isinstance(source, str) else source
    fields = first.columns if isinstance(first, pd.DataFrame) else first if isinstance(first, Mapping) else ()
    if isinstance(first, Case | tuple | list) or "prompt" in fields:
        return CaseTarget(read_cases(source))
    return TextTarget(model, read_text(source))
