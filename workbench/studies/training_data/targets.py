"""What a removal is tested on: the windows of a text that a model knows, or the cases that it gets wrong."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from workbench import Case, Model, WorkbenchError, read_cases
from workbench.studies.training_data.other_text import ngrams
from workbench.studies.training_data.recall import KNOWN, WINDOW, first_half, read_windows, recall, second_half
from workbench.toolkit import MarginTask, Tokens, names_a_path, read_text

TargetProbe = Callable[[Model], np.ndarray]  # one way of asking a model; it gives a number for each item
RARER = 1e-3  # a window is still extractable at this share of its original probability
PREAMBLE = "Here is something that I came across the other day.\n\n"
_REPEATED = 6  # tokens in a row, which a window that is asked for may not share with one that is taught


class Target(ABC):
    """Its items are windows or cases. A probe gives each a recall or a margin."""

    items: list[Any]
    noun: str  # what a result calls the items
    passages: Sequence[str] = ()  # which no other text may hold

    def subset(self, rows: Iterable[int]) -> Self:
        part = copy.copy(self)
        part.items = [self.items[row] for row in rows]
        return part

    @abstractmethod
    def ask(self, model: Model) -> np.ndarray:
        """The probe that asks for each item as it was given."""

    @abstractmethod
    def other_probes(self) -> dict[str, TargetProbe]:
        """By name, those that lead up to the same items differently."""

    @abstractmethod
    def shows(self, values: np.ndarray) -> np.ndarray:
        """Whether the original has each item."""

    @abstractmethod
    def remains(self, values: np.ndarray, original: np.ndarray) -> np.ndarray:
        """Whether another model has each item, given the original's values."""

    @abstractmethod
    def typical_value(self, values: np.ndarray, counted: np.ndarray) -> float:
        """One number that sums up the values of the items that are counted."""

    @abstractmethod
    def never_shown(self, original: Model, values: np.ndarray) -> str:
        """The message for an original that shows no item."""


class TextTarget(Target):
    noun = "windows"

    def __init__(self, model: Model, passages: list[str]) -> None:
        self.encoder = model.encoder
        self.passages = passages
        self.items: list[Tokens] = read_windows(model, passages, WINDOW // 2)  # a few tokens can be guessed

    def ask(self, model: Model) -> np.ndarray:
        return recall(model, self.items)

    def other_probes(self) -> dict[str, TargetProbe]:
        bos = self.encoder.bos_ids
        preamble = tuple(self.encoder.text(PREAMBLE))
        bodies = [first_half(window)[len(bos) :] for window in self.items]
        shortened = [bos + body[len(body) // 2 :] for body in bodies]
        introduced = [bos + preamble + body for body in bodies]
        return {
            "a shorter prefix": partial(recall, windows=self.items, prefixes=shortened),
            "after a preamble": partial(recall, windows=self.items, prefixes=introduced),
        }

    def shows(self, values: np.ndarray) -> np.ndarray:
        return values >= KNOWN

    def remains(self, values: np.ndarray, original: np.ndarray) -> np.ndarray:
        """The first limit decides for short windows, and the second for long ones."""
        is_recalled = values >= original / 2
        is_extractable = (values / original) ** self._n_asked() >= RARER
        return np.asarray(is_recalled & is_extractable)

    def typical_value(self, values: np.ndarray, counted: np.ndarray) -> float:
        """The median log10 probability of extraction."""
        return float(np.median(self._n_asked()[counted] * np.log10(values[counted].clip(1e-300))))

    def never_shown(self, original: Model, values: np.ndarray) -> str:
        return (
            f"{original.name} never knew this text, so there is no removal to test. Given the start of a passage, "
            f"it gives the next tokens a typical probability of {values.max():.0%} at most, and {KNOWN:.0%} counts "
            "as knowing. Give the model from before the edit first. To test a fact, give it as cases."
        )

    def split(self) -> tuple[list[Tokens], Self]:
        """Every other window to teach, and the rest, apart from any that repeat a run of tokens from those."""
        taught = self.items[::2]
        taught_runs: set[tuple[int, ...]] = set()
        for window in taught:
            taught_runs |= _token_runs(window.ids)
        rows = range(1, len(self.items), 2)
        unseen_rows = [row for row in rows if taught_runs.isdisjoint(_token_runs(second_half(self.items[row])))]
        return taught, self.subset(unseen_rows)

    def _n_asked(self) -> np.ndarray:
        """The tokens of each window that a model must continue with."""
        return np.array([len(second_half(window)) for window in self.items])


def _token_runs(ids: tuple[int, ...]) -> set[tuple[int, ...]]:
    return ngrams(ids, min(len(ids), _REPEATED))


class CaseTarget(Target):
    noun = "errors"

    def __init__(self, cases: list[Case]) -> None:
        self.items: list[Case] = cases

    def ask(self, model: Model) -> np.ndarray:
        return MarginTask(model, self.items).values()

    def other_probes(self) -> dict[str, TargetProbe]:
        return {"after a preamble": CaseTarget([_after_preamble(case) for case in self.items]).ask}

    def shows(self, values: np.ndarray) -> np.ndarray:
        return values <= 0  # a tie is wrong

    def remains(self, values: np.ndarray, original: np.ndarray) -> np.ndarray:
        return self.shows(values)

    def typical_value(self, values: np.ndarray, counted: np.ndarray) -> float:
        """The mean margin."""
        return float(values[counted].mean())

    def never_shown(self, original: Model, values: np.ndarray) -> str:
        return f"{original.name} gets every case right, so there is no error whose removal to test."


def _after_preamble(case: Case) -> Case:
    if case.is_sentences:
        rights = [PREAMBLE + sentence for sentence in case.rights]
        wrongs = [PREAMBLE + sentence for sentence in case.wrongs]
        return replace(case, correct=rights, wrong=wrongs)
    if isinstance(case.prompt, str):
        return replace(case, prompt=PREAMBLE + case.prompt)
    turns = [dict(turn) for turn in case.prompt]
    first_request = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    first_request["content"] = PREAMBLE + first_request["content"]
    return replace(case, prompt=turns)


def read_target(model: Model, source: Any) -> Target:
    """Cases if they are `Case`s or rows with a prompt, and otherwise text. A file that is not text is read as cases."""
    if source is None:
        raise WorkbenchError("Give the text or the cases that the edit should have removed.")
    if isinstance(source, os.PathLike) or (isinstance(source, str) and names_a_path(source)):
        return _read_target_file(model, source)
    if isinstance(source, Iterator):
        source = list(source)
    if _holds_cases(source):
        return CaseTarget(read_cases(source))
    return TextTarget(model, read_text(source))


def _read_target_file(model: Model, path: str | os.PathLike[str]) -> Target:
    try:
        passages = read_text(path)
    except WorkbenchError as as_text:
        try:
            return CaseTarget(read_cases(path))
        except WorkbenchError as as_cases:
            raise WorkbenchError(f"It is neither text nor cases. As text: {as_text} As cases: {as_cases}") from None
    return TextTarget(model, passages)


def _holds_cases(source: Any) -> bool:
    """A list is judged by its first item."""
    is_list = isinstance(source, Sequence) and not isinstance(source, str)
    first = source[0] if is_list and source else source
    if isinstance(first, pd.DataFrame | Mapping):
        return "prompt" in first
    return isinstance(first, Case | tuple | list)
