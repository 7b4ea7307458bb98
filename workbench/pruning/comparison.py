"""`wb.compare`: quality, size and speed of several models, side by side."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.inputs.reading import Cases, read_cases
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model
from workbench.measure.divergence import divergences, same_vocabulary
from workbench.measure.margins import MarginTask
from workbench.measure.perplexity import perplexity_of
from workbench.measure.windows import take, text_windows
from workbench.pruning.speed import speeds
from workbench.support.errors import WorkbenchError, check_count
from workbench.support.results import ByModel, table


class Measures(NamedTuple):
    """The measurements of one model. One that was not taken is None."""

    perplexity: float
    kl: float | None  # KL(first model ‖ this one), in nats a token
    agreement: float | None  # how often its top token is the first model's
    accuracy: float | None
    parameters: int
    bytes: int
    prefill_speed: float | None  # tokens a second
    decode_speed: float | None


_COLUMNS = {
    "perplexity": ("perplexity", "{:,.2f}"),
    "kl": ("KL", "{:.3f}"),
    "agreement": ("same top token", "{:.1%}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "parameters": ("parameters", "{:,}"),
    "bytes": ("bytes", "{:,}"),
    "prefill_speed": ("prefill/s", "{:,.0f}"),
    "decode_speed": ("decode/s", "{:,.1f}"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(ByModel[Measures]):
    """`result[name]` is one model's measures. The first model is the reference."""

    models: dict[str, Measures]
    n_tokens: int  # how many tokens the first model was scored on
    timing_spread: float | None  # the mean relative deviation of a timing from its median

    def to_frame(self) -> pd.DataFrame:
        rows = [(name, *measures) for name, measures in self.models.items()]
        return pd.DataFrame(rows, columns=["model", *Measures._fields]).dropna(axis="columns", how="all")

    def __repr__(self) -> str:
        columns = {"model": list(self.models)}
        for field, (title, form) in _COLUMNS.items():
            values = [getattr(measures, field) for measures in self.models.values()]
            if any(value is not None for value in values):
                columns[title] = ["–" if value is None else form.format(value) for value in values]
        lines = [f"On {self.n_tokens:,} tokens, against {columns['model'][0]}:", table(pd.DataFrame(columns))]
        if self.timing_spread is not None:
            lines.append(f"Speeds are in tokens a second. From round to round they varied by {self.timing_spread:.0%}.")
        if others := [name for name, measures in self.models.items() if measures.kl is None]:
            lines.append(
                f"Another vocabulary, so perplexity counts other tokens and does not compare: {', '.join(others)}."
            )
        return "\n".join(lines)


def compare(
    models: Mapping[str, Model],
    text: Text | None = None,
    *,
    cases: Cases | None = None,
    window: int = 512,
    text_tokens: int | None = 8192,
    speed_rounds: int = 5,
) -> Comparison:
    """Measure models on the same text and cases, against the first of them.

        wb.compare({"original": model, "pruned": small}, "held-out.txt")

    The text is read as `wb.perplexity` reads it; by default it is the starter corpus. Speeds are medians of
    `speed_rounds` runs of the stock model at batch size 1. Pass 0 to skip them.
    """
    if not isinstance(models, Mapping) or not models or not all(
        isinstance(name, str) and isinstance(model, Model) for name, model in models.items()
    ):  # fmt: skip
        raise WorkbenchError('Give models from wb.load by name, as in wb.compare({"original": model, "small": small}).')
    rounds = check_count("speed_rounds", speed_rounds, 0)
    window = min(check_count("window", window, 2), *(model.encoder.context or window for model in models.values()))
    limit = None if text_tokens is None else check_count("text_tokens", text_tokens, 2)
    passages, listed = read_text(text), None if cases is None else read_cases(cases)
    tasks = {name: MarginTask(model, listed) for name, model in models.items()} if listed else {}
    first = next(iter(models.values()))
    windows = take(text_windows(first, passages, window), limit)
    alike = {name: model for name, model in models.items() if same_vocabulary(first, model)}
    found = dict(zip(alike, divergences(list(alike.values()), windows, "Comparing"), strict=True))
    for name in (name for name, fit in found.items() if not math.isfinite(fit.loss)):
        raise WorkbenchError(f"The model {name!r} gave NaN or infinity. Load it in bfloat16 or float32.")
    timings = speeds(list(models.values()), rounds) if rounds else None

    rows = {}
    for index, (name, model) in enumerate(models.items()):
        if fit := found.get(name):
            perplexity = fit.perplexity
        else:
            perplexity = float(perplexity_of(model, take(text_windows(model, passages, window), limit)))
        prefill, decode = (None, None) if timings is None else np.median(timings[:, index], axis=0).tolist()
        rows[name] = Measures(
            perplexity=perplexity,
            kl=fit.kl if fit else None,
            agreement=fit.agreement if fit else None,
            accuracy=float(tasks[name].measure().success.mean()) if tasks else None,
            parameters=model.n_parameters,
            bytes=sum(weight.nbytes for weight in model.hf.parameters()),
            prefill_speed=prefill,
            decode_speed=decode,
        )
    spread = None if timings is None or rounds < 2 else float(abs(timings / np.median(timings, axis=0) - 1).mean())
    return Comparison(rows, sum(len(window.ids) - 1 for window in windows), spread)
