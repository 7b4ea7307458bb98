"""Linear probes: can a variable be read from the residual stream?"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from workbench.causal.activations import activations
from workbench.core.sites import layers_with, site_name
from workbench.core.structure import RESID_POST
from workbench.inputs.cases import Case
from workbench.inputs.reading import Cases
from workbench.inputs.splits import Split, as_split, set_numbers
from workbench.inputs.variables import Variable, is_continuous, read_variable
from workbench.loading.model import Model, check_model
from workbench.measure.intervals import bootstrap_rate
from workbench.support.errors import WorkbenchError, check_seed
from workbench.support.results import Result, table

RIDGES = (10.0, 1.0, 0.1, 0.01, 0.001)  # as shares of the features' mean energy; a tie goes to the first
SHUFFLES = 20
MAX_CASES = 10_000  # the fit takes memory by their square


@dataclass(frozen=True, eq=False, repr=False)
class Probe(Result):
    """Scores are accuracies on held-out cases, or R² for a continuous target. Arrays are [layer]."""

    classes: list[Any]  # empty for a continuous target
    layers: list[int]
    scores: np.ndarray
    intervals: np.ndarray  # [layer, 2], at 95%; NaN for R²
    control: np.ndarray  # the mean score of probes that were trained on shuffled labels
    majority: float  # the score of always giving the commonest training label, or the mean
    layer: int  # the best one on the validation cases
    cases: list[Case]  # the held-out ones
    predictions: np.ndarray  # [layer, case], as classes or numbers
    directions: np.ndarray = field(compare=False)  # [layer, class, d_model]

    def site(self, layer: int | None = None) -> str:
        """Where a layer's probe reads; by default the best one's."""
        return site_name(self.layers[self._row(layer)], RESID_POST)

    def direction(self, label: Any = None, layer: int | None = None) -> np.ndarray:
        """For `wb.steer`. A strength of 1 moves the probe's reading from the other classes' mean to that of `label`,
        by default the last class. For a continuous target, it raises the reading by 1.
        """
        if label is not None and label not in self.classes:
            raise WorkbenchError(f"label must be one of the probe's classes, {self.classes!r:.200}, not {label!r}.")
        return np.asarray(self.directions[self._row(layer), -1 if label is None else self.classes.index(label)])

    def _row(self, layer: int | None) -> int:
        if layer is not None and layer not in self.layers:
            raise WorkbenchError(f"The probed layers are {self.layers[0]} to {self.layers[-1]}, not {layer!r}.")
        return self.layers.index(self.layer if layer is None else layer)

    def to_frame(self) -> pd.DataFrame:
        ends = {"score_low": self.intervals[:, 0], "score_high": self.intervals[:, 1]}
        return pd.DataFrame({"layer": self.layers, "score": self.scores, **ends, "shuffled": self.control})

    def __repr__(self) -> str:
        at, kind = self._row(None), "accuracy" if self.classes else "R²"
        return (
            f"Layer {self.layer} reads best on validation cases. On {len(self.cases)} held-out ones its {kind} is "
            f"{self.scores[at]:.2f}, against {self.control[at]:.2f} with shuffled labels and {self.majority:.2f} for a "
            f"constant guess.\n{table(self.to_frame().dropna(axis=1).round(2))}"
        )


def probe(model: Model, cases: Cases | Split, target: Variable, *, position: int = -1, seed: int = 0) -> Probe:
    """Fit a linear probe on the stream after each layer, and score it on cases unrelated to those that it saw.

        found = wb.probe(model, cases, lambda case: "first" in case.group)
        with wb.steer(model, found.site(), found.direction(True), strength=2): ...

    `target` is a field of the cases such as "group", a function of a case, or a list with a value for each. It is read
    at the token that predicts the answer, or at `position`. A probe shows what is there, not what the model uses.
    """
    check_model(model)
    listed, rows = as_split(cases, check_seed(seed))
    if len(listed) > MAX_CASES:
        raise WorkbenchError(f"A probe takes up to {MAX_CASES:,} cases, and got {len(listed):,}. Give a sample.")
    if position == "all":
        raise WorkbenchError("position must be one whole number, such as -1.")
    values = read_variable("target", target, listed)
    classes = [] if is_continuous(values) else sorted(set(values), key=lambda value: (isinstance(value, str), value))
    goals = np.array([[value == each for each in classes] if classes else [value] for value in values], dtype=float)
    search, validation, held_out = rows
    fitted = search + validation
    for name, own in (("all the", range(len(listed))), ("all the training", search), ("all the held-out", held_out)):
        if len(seen := {values[row] for row in own}) < 2:
            raise WorkbenchError(
                f"The target is {seen.pop()!r:.80} in {name} cases, so there is nothing to tell apart. Give cases of "
                "at least two classes, in several related sets each."
            )
    layers, rng = layers_with(model, RESID_POST), np.random.default_rng(seed)
    found = activations(model, listed, [site_name(layer, RESID_POST) for layer in layers], position=position)
    shuffled = [goals[rng.permutation(fitted)] for _ in range(SHUFFLES)]
    unseen = [listed[row] for row in held_out]
    sets, results = set_numbers(unseen), []
    for features in (found.pop(site_name(layer, RESID_POST)).double().numpy() for layer in layers):
        trial = _Ridge(features[search])
        tried = [_merit(trial.predict(features[validation], goals[search], each), goals[validation]) for each in RIDGES]
        final, ridge = _Ridge(features[fitted]), RIDGES[tried.index(max(tried))]
        guesses, *controls = (final.predict(features[held_out], each, ridge) for each in (goals[fitted], *shuffled))
        right = guesses.argmax(1) == goals[held_out].argmax(1)
        read = np.array(classes, dtype=object)[guesses.argmax(1)] if classes else guesses[:, 0]
        interval = bootstrap_rate(right, sets, rng)[1:] if classes else (np.nan, np.nan)
        control = np.mean([_merit(each, goals[held_out])[0] for each in controls])
        direction = _directions(final.weights(goals[fitted], ridge), features[fitted], goals[fitted])
        results.append((_merit(guesses, goals[held_out])[0], interval, control, direction, max(tried), read))
    scores, intervals, control, directions, merits, readings = zip(*results, strict=True)
    constant = _merit(np.tile(goals[fitted].mean(0), (len(held_out), 1)), goals[held_out])[0]
    arrays = np.array(scores), np.array(intervals), np.array(control)
    best = layers[merits.index(max(merits))]
    return Probe(
        classes, layers, *arrays, constant, best, unseen, np.array(readings), np.array(directions, dtype=np.float32)
    )


class _Ridge:
    """Ridge regression on standardised features. One decomposition serves every penalty and every shuffle."""

    def __init__(self, features: np.ndarray) -> None:
        self.mean, spread = features.mean(0), features.std(0)
        self.scale = np.where(spread > 1e-4 * np.abs(features).mean(), spread, np.inf)  # less is rounding
        self.left, self.singular, self.right = np.linalg.svd((features - self.mean) / self.scale, full_matrices=False)

    def weights(self, goals: np.ndarray, ridge: float) -> np.ndarray:
        gains = self.singular / (self.singular**2 + ridge * max(np.mean(self.singular**2), 1e-12))
        return np.asarray(
            self.right.T @ (gains[:, None] * (self.left.T @ (goals - goals.mean(0)))) / self.scale[:, None]
        )

    def predict(self, features: np.ndarray, goals: np.ndarray, ridge: float) -> np.ndarray:
        return np.asarray((features - self.mean) @ self.weights(goals, ridge) + goals.mean(0))


def _merit(guesses: np.ndarray, goals: np.ndarray) -> tuple[float, float]:
    """The score, and R² to break ties."""
    explained = float(1 - np.square(guesses - goals).sum() / max(np.square(goals - goals.mean(0)).sum(), 1e-12))
    return float((guesses.argmax(1) == goals.argmax(1)).mean()) if goals.shape[1] > 1 else explained, explained


def _directions(weights: np.ndarray, features: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """How the stream varies with a reading (Haufe et al., 2014). The weights mostly cancel noise, and steer badly."""
    features = features - features.mean(0)
    readings, gaps = features @ weights, np.ones(goals.shape[1])
    for at, members in enumerate(goals.T > 0 if len(gaps) > 1 else ()):
        gaps[at] = readings[members, at].mean() - readings[~members, at].mean() if members.any() else 0
    return np.asarray((features.T @ readings * gaps / np.square(readings).sum(0).clip(1e-30)).T)
