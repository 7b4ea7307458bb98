"""`wb.compare_extraction`: several models on one text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from workbench.inputs.text import Text
from workbench.loading.load import ModelSource, by_name, load
from workbench.loading.model import Model
from workbench.loading.shards import check_loadable
from workbench.memorization.extraction import check_settings, measure_extraction, read_texts
from workbench.memorization.report import THRESHOLD, Extraction
from workbench.support.results import ByModel, table


@dataclass(frozen=True, eq=False, repr=False)
class Extractions(ByModel[Extraction]):
    """`result[name]` is one model's `Extraction`."""

    models: dict[str, Extraction]
    interrupted: bool

    def __repr__(self) -> str:
        frame, settings = self.to_frame(), next(iter(self.models.values())).settings
        shown = frame.assign(coverage=frame["coverage"].map("{:.1%}".format), best=frame["best"].map("{:.2g}".format))
        head = f"Extraction ({settings}). A window is extractable if p ≥ {THRESHOLD:g}; best is the highest p."
        return "\n".join([head, table(shown), *["  Interrupted: not every window was measured."] * self.interrupted])

    def to_frame(self) -> pd.DataFrame:
        rows = [
            {"model": name, "on": kind, **each.summary()}
            for name, result in self.models.items()
            for kind, each in (("text", result), ("control", result.control))
            if each
        ]
        return pd.DataFrame(rows)


def compare_extraction(
    models: Sequence[ModelSource] | Mapping[str, ModelSource],
    text: Text,
    *,
    prefix: int = 50,
    suffix: int = 50,
    stride: int = 50,
    stride_unit: str = "tokens",
    temperature: float = 1.0,
    top_k: int | None = 40,
    control: Text | bool = True,
) -> Extractions:
    """`wb.extraction` for a list or dict of models, hub ids or folders, which are loaded one at a time.

    Windows differ between tokenizers, so compare coverage, which counts characters. Ctrl-C returns what is done.
    """
    given, settings = by_name(models, 1), check_settings(prefix, suffix, stride, stride_unit, temperature, top_k)
    passages, unseen = read_texts(text, control)
    for model in given.values():
        if not isinstance(model, Model):
            check_loadable(model)
    done: dict[str, Extraction] = {}
    try:
        for name, model in given.items():
            done[name] = measure_extraction(
                model if isinstance(model, Model) else load(model), name, passages, unseen, settings
            )
            if done[name].interrupted:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        if not done:
            raise
        return Extractions(done, interrupted=True)
    return Extractions(done, interrupted=False)
