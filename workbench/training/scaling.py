"""A scaling fit: loss = floor + scale / tokens^exponent, and what it predicts for a longer run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from workbench.support.errors import WorkbenchError, check_count
from workbench.support.results import Result

FEWEST = 5  # points, for a law with three numbers
_HUBER, _DRAWS = 0.01, 200  # residuals of more than 1% count linearly
_STARTS = list(product((0.0, 0.5, 0.9), (0.1, 0.5)))  # the floor as a share of the lowest loss, and the exponent


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Result):
    """The held-out KL that a run of `tokens` tokens is predicted to reach, with a 95% interval."""

    tokens: int
    kl: float
    low: float
    high: float
    floor: float
    exponent: float
    points: int

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([self.to_dict()])

    def __repr__(self) -> str:
        return (
            f"After {self.tokens:,} tokens, a KL of {self.kl:.3f} (95% interval {self.low:.3f} to {self.high:.3f}), "
            f"by a fit to {self.points} points with a floor of {self.floor:.3f} and an exponent of {self.exponent:.2f}."
            "\nThe interval covers the scatter of those points, and not a change in the curve's shape."
        )


def forecast(seen: Sequence[int], losses: Sequence[float], tokens: int) -> Forecast:
    """Huber loss on the log, from several starts (Hoffmann et al., 2022). The interval is a bootstrap over points."""
    tokens = check_count("tokens", tokens)
    if len(seen) < FEWEST:
        raise WorkbenchError(
            f"A scaling fit needs at least {FEWEST} evaluations after the start, and this run has {len(seen)}. "
            "Train for longer, or lower evaluate_every."
        )
    x, y = np.array(seen) / seen[-1], np.array(losses)
    if y.min() <= 0 or y[-1] >= y[0]:
        raise WorkbenchError("The held-out KL did not fall, so there is no trend to extend. Lower learning_rate.")
    law, rng, far = _fit(x, y), np.random.default_rng(0), np.array(tokens / seen[-1])
    draws = (rng.integers(len(x), size=len(x)) for _ in range(_DRAWS))
    others = [_predict(_fit(x[rows], y[rows], [law]), far) for rows in draws if len(set(rows)) >= len(law)]
    own, (low, high) = float(_predict(law, far)), np.quantile(others, [0.025, 0.975]).tolist()
    return Forecast(tokens, own, min(low, own), max(high, own), float(law[0]), float(law[2]), len(x))


def _predict(law: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.asarray(law[0] + law[1] * x ** -law[2])


def _fit(x: np.ndarray, y: np.ndarray, starts: list[np.ndarray] | None = None) -> np.ndarray:
    starts = starts or [np.array([share * y.min(), (1 - share) * y.min(), power]) for share, power in _STARTS]
    options = {"bounds": ([0, 1e-12, 0], [np.inf, np.inf, 3]), "loss": "huber", "f_scale": _HUBER}
    fits = [least_squares(lambda law: np.log(_predict(law, x) / y), start, **options) for start in starts]
    return np.asarray(min(fits, key=lambda fit: fit.cost).x)
