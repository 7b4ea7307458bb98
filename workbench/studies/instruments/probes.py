"""Linear probes: can a variable be read from the residual stream?

Each layer's probe is a ridge regression. The validation cases choose its penalty and the best layer. It is then fitted
again with those cases too, and scored on the held-out ones, beside probes that were fitted to shuffled labels.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench import Case, Model, Split, WorkbenchError, activations
from workbench.toolkit import (
    Cases,
    Kind,
    Result,
    as_split,
    bootstrap_rate,
    check_model,
    check_seed,
    is_continuous,
    layers_with,
    read_variable,
    set_numbers,
    site_name,
    table,
)

RIDGES = (10.0, 1.0, 0.1, 0.01, 0.001)  # as shares of the features' mean energy; a tie goes to the first
SHUFFLES = 20
MAX_CASES = 10_000  # the fit takes memory by their square


@dataclass(frozen=True, eq=False, repr=False)
class Probe(Result):
    """What `wb.probe` found. A score is an accuracy on held-out cases, or R² for a continuous target.

    Attributes:
        layers: Those that were probed.
        layer: The best one on the validation cases.
        scores: [layer].
        intervals: [layer, 2], at 95%; NaN for R².
        control: [layer], the mean score of probes trained on shuffled labels.
        majority: The score of always giving the commonest training label, or the mean.
        classes: The target's values; empty for a continuous target.
        cases: The held-out ones.
        predictions: [layer, case], as classes or numbers.
        directions: [layer, class, d_model].
        site: Where the probe of a `layer` reads; by default the best one's.
        direction: A vector for `wb.steer` that moves the reading toward a `label`.
    """

    classes: list[Any]
    layers: list[int]
    scores: np.ndarray
    intervals: np.ndarray
    control: np.ndarray
    majority: float
    layer: int
    cases: list[Case]
    predictions: np.ndarray
    directions: np.ndarray = field(compare=False)

    def site(self, layer: int | None = None) -> str:
        """Returns the site that a layer's probe reads; by default the best one's."""
        return site_name(self.layers[self._row(layer)], Kind.RESID_POST)

    def direction(self, label: Any = None, layer: int | None = None) -> np.ndarray:
        """Returns a vector for `wb.steer`. A strength of 1 moves the probe's reading from the other classes' mean to
        that of `label`, by default the last class, or raises a continuous reading by 1.
        """
        if label is not None and label not in self.classes:
            raise WorkbenchError(f"label must be one of the probe's classes, {self.classes!r:.200}, not {label!r}.")
        column = -1 if label is None else self.classes.index(label)
        return np.asarray(self.directions[self._row(layer), column])

    def _row(self, layer: int | None) -> int:
        if layer is None:
            layer = self.layer
        if layer not in self.layers:
            raise WorkbenchError(f"The probed layers are {self.layers[0]} to {self.layers[-1]}, not {layer!r}.")
        return self.layers.index(layer)

    def to_frame(self) -> pd.DataFrame:
        low, high = self.intervals.T
        return pd.DataFrame(
            {"layer": self.layers, "score": self.scores, "score_low": low, "score_high": high, "shuffled": self.control}
        )

    def __repr__(self) -> str:
        best = self._row(None)
        measure = "accuracy" if self.classes else "R²"
        return (
            f"Layer {self.layer} reads best on validation cases. On {len(self.cases)} held-out ones its {measure} is "
            f"{self.scores[best]:.2f}, against {self.control[best]:.2f} with shuffled labels and {self.majority:.2f} "
            f"for a constant guess.\n{table(self.to_frame().dropna(axis=1).round(2))}"
        )


class _ProbeData(NamedTuple):
    """What the probes of all layers share."""

    classes: list[Any]
    goals: np.ndarray  # [case, output]: one-hot classes, or one number
    search: list[int]
    validation: list[int]
    held_out: list[int]
    held_out_sets: np.ndarray  # the number of each one's set of related cases
    shuffled_goals: list[np.ndarray]  # those of the search and validation cases, in random orders


class _Merit(NamedTuple):
    """It compares by score, and in a tie by R²."""

    score: float
    r_squared: float


class _LayerProbe(NamedTuple):
    validation_merit: _Merit
    score: float
    interval: tuple[float, float]
    control: float
    predictions: np.ndarray  # [held-out case]
    directions: np.ndarray  # [output, d_model]


def probe(
    model: Model,
    cases: Cases | Split,
    target: str | Callable[[Case], Any] | Iterable[Any],
    *,
    position: int = -1,
    seed: int = 0,
) -> Probe:
    """Fits a linear probe on the stream after each layer, and returns its scores on cases unrelated to those that it
    saw, with directions for steering.

        found = wb.probe(model, cases, lambda case: "first" in case.group)
        with wb.steer(model, found.site(), found.direction(True), strength=2): ...

    `target` is a field of the cases such as "group", a function of a case, or a list with a value for each. It is read
    at the token that predicts the answer, or at `position`. A probe shows what is there, not what the model uses.

    Numbers with over 12 distinct values are scored by R², and classes by accuracy. The direction is how the stream
    varies with the probe's reading (Haufe et al., 2014); a strength of 1 moves the reading from the other classes' mean
    to the named class's.
    """
    check_model(model)
    all_cases, (search, validation, held_out) = as_split(cases, check_seed(seed))
    if len(all_cases) > MAX_CASES:
        raise WorkbenchError(f"A probe takes up to {MAX_CASES:,} cases, and got {len(all_cases):,}. Give a sample.")
    if position == "all":
        raise WorkbenchError("position must be one whole number, such as -1.")
    values = read_variable("target", target, all_cases)
    _check_varies(values, range(len(values)), "all the")
    _check_varies(values, search, "all the training")
    _check_varies(values, held_out, "all the held-out")

    rng = np.random.default_rng(seed)
    classes, goals = _encode_target(values)
    held_out_cases = [all_cases[row] for row in held_out]
    data = _ProbeData(
        classes=classes,
        goals=goals,
        search=search,
        validation=validation,
        held_out=held_out,
        held_out_sets=set_numbers(held_out_cases),
        shuffled_goals=[goals[rng.permutation(search + validation)] for _ in range(SHUFFLES)],
    )
    layers = layers_with(model, Kind.RESID_POST)
    sites = [site_name(layer, Kind.RESID_POST) for layer in layers]
    streams = activations(model, all_cases, sites, position=position)
    probes = [_probe_layer(streams.pop(site).double().numpy(), data, rng) for site in sites]

    merits = [fitted.validation_merit for fitted in probes]
    constant_guesses = np.tile(goals[search + validation].mean(0), (len(held_out), 1))
    return Probe(
        classes=classes,
        layers=layers,
        scores=np.array([fitted.score for fitted in probes]),
        intervals=np.array([fitted.interval for fitted in probes]),
        control=np.array([fitted.control for fitted in probes]),
        majority=_merit(constant_guesses, goals[held_out]).score,
        layer=layers[merits.index(max(merits))],
        cases=held_out_cases,
        predictions=np.array([fitted.predictions for fitted in probes]),
        directions=np.array([fitted.directions for fitted in probes], dtype=np.float32),
    )


def _check_varies(values: list[Any], rows: Sequence[int], which: str) -> None:
    distinct = {values[row] for row in rows}
    if len(distinct) < 2:
        raise WorkbenchError(
            f"The target is {distinct.pop()!r:.80} in {which} cases, so there is nothing to tell apart. Give cases of "
            "at least two classes, in several related sets each."
        )


def _encode_target(values: list[Any]) -> tuple[list[Any], np.ndarray]:
    """The classes, of which a continuous target has none, and the [case, output] goals of the regression."""
    if is_continuous(values):
        return [], np.array(values, dtype=float)[:, None]
    classes = sorted(set(values), key=lambda value: (isinstance(value, str), value))  # numbers come before text
    goals = np.zeros((len(values), len(classes)))
    for row, value in enumerate(values):
        goals[row, classes.index(value)] = 1
    return classes, goals


def _probe_layer(features: np.ndarray, data: _ProbeData, rng: np.random.Generator) -> _LayerProbe:
    """Fits and scores the probe of one layer's [case, d_model] stream."""
    ridge, validation_merit = _choose_ridge(features, data)
    known = data.search + data.validation
    regression = _Ridge(features[known])
    test_features = features[data.held_out]
    test_goals = data.goals[data.held_out]
    guesses = regression.predict(test_features, data.goals[known], ridge)

    control_scores = []
    for shuffled in data.shuffled_goals:
        control_scores.append(_merit(regression.predict(test_features, shuffled, ridge), test_goals).score)
    if data.classes:
        predictions = np.array(data.classes, dtype=object)[guesses.argmax(1)]
        accuracy = bootstrap_rate(guesses.argmax(1) == test_goals.argmax(1), data.held_out_sets, rng)
        interval = accuracy.low, accuracy.high
    else:
        predictions = guesses[:, 0]
        interval = np.nan, np.nan
    weights = regression.weights(data.goals[known], ridge)
    return _LayerProbe(
        validation_merit=validation_merit,
        score=_merit(guesses, test_goals).score,
        interval=interval,
        control=float(np.mean(control_scores)),
        predictions=predictions,
        directions=_steering_directions(weights, features[known], data.goals[known]),
    )


def _choose_ridge(features: np.ndarray, data: _ProbeData) -> tuple[float, _Merit]:
    """The penalty with which the search cases best predict the validation cases, and how well they do."""
    regression = _Ridge(features[data.search])
    merits = []
    for ridge in RIDGES:
        guesses = regression.predict(features[data.validation], data.goals[data.search], ridge)
        merits.append(_merit(guesses, data.goals[data.validation]))
    best = max(merits)
    return RIDGES[merits.index(best)], best


class _Ridge:
    """Ridge regression on standardised features. One decomposition serves every penalty and every shuffle."""

    def __init__(self, features: np.ndarray) -> None:
        self.mean = features.mean(0)
        spread = features.std(0)
        varies = spread > 1e-4 * np.abs(features).mean()  # by more than rounding
        self.scale = np.where(varies, spread, np.inf)
        self.left, self.singular, self.right = np.linalg.svd((features - self.mean) / self.scale, full_matrices=False)

    def weights(self, goals: np.ndarray, ridge: float) -> np.ndarray:
        """[feature, output], for features as they are given."""
        penalty = ridge * max(np.mean(self.singular**2), 1e-12)
        gains = self.singular / (self.singular**2 + penalty)
        along_components = self.left.T @ (goals - goals.mean(0))
        return np.asarray(self.right.T @ (gains[:, None] * along_components) / self.scale[:, None])

    def predict(self, features: np.ndarray, goals: np.ndarray, ridge: float) -> np.ndarray:
        """[case, output] for new features, by the fit to these goals."""
        return np.asarray((features - self.mean) @ self.weights(goals, ridge) + goals.mean(0))


def _merit(guesses: np.ndarray, goals: np.ndarray) -> _Merit:
    spread = max(np.square(goals - goals.mean(0)).sum(), 1e-12)
    r_squared = float(1 - np.square(guesses - goals).sum() / spread)
    if goals.shape[1] == 1:
        return _Merit(score=r_squared, r_squared=r_squared)
    accuracy = float((guesses.argmax(1) == goals.argmax(1)).mean())
    return _Merit(score=accuracy, r_squared=r_squared)


def _steering_directions(weights: np.ndarray, features: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """How the stream varies with a reading (Haufe et al., 2014). The weights mostly cancel noise, and steer badly."""
    centred = features - features.mean(0)
    readings = centred @ weights  # [case, output]
    n_outputs = goals.shape[1]
    steps = np.ones(n_outputs)  # how far a strength of 1 moves each reading
    if n_outputs > 1:
        for output in range(n_outputs):
            is_member = goals[:, output] > 0
            if is_member.any():
                steps[output] = readings[is_member, output].mean() - readings[~is_member, output].mean()
            else:
                steps[output] = 0
    directions = centred.T @ readings * steps / np.square(readings).sum(0).clip(1e-30)
    return np.asarray(directions.T)
