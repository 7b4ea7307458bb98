"""`wb.compare_extraction`: several models on one text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from workbench import Model, load
from workbench.studies.memorization.extraction import check_settings, measure_extraction, read_scans
from workbench.studies.memorization.report import INTERRUPTED, THRESHOLD, Extraction, summaries
from workbench.toolkit import ByModel, ModelFiles, ModelSource, Text, by_name, divisible, table


@dataclass(frozen=True, eq=False, repr=False)
class Extractions(ByModel[Extraction]):
    """How likely several models are to reproduce one text. `result[name]` is one model's `Extraction`.

    Attributes:
        models: Each one's `Extraction`, by name.
        interrupted: Whether Ctrl-C left some windows or models unmeasured.
    """

    models: dict[str, Extraction]
    interrupted: bool

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for name, result in self.models.items():
            for measured_on, summary in summaries(result).items():
                rows.append({"model": name, "on": measured_on, **summary})
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        settings = next(iter(self.models.values())).settings
        frame = self.to_frame()
        frame["coverage"] = frame["coverage"].map("{:.1%}".format)
        frame["best"] = frame["best"].map("{:.2g}".format)
        lines = [
            f"Extraction ({settings}). A window is extractable if p ≥ {THRESHOLD:g}; best is the highest p.",
            table(frame),
        ]
        if self.interrupted:
            lines.append(INTERRUPTED)
        return "\n".join(lines)


@divisible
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
    """Runs `wb.extraction` on a list or dict of models, hub ids or folders, which are loaded one at a time. It returns
    each one's result by name.

    Windows differ between tokenizers, so compare coverage, which counts characters. Ctrl-C returns what is done.
    """
    sources = by_name(models, 1)
    settings = check_settings(prefix, suffix, stride, stride_unit, temperature, top_k)
    tested, unseen = read_scans(text, control, settings)
    for source in sources.values():
        if not isinstance(source, Model):
            ModelFiles(source).check_loadable()

    results: dict[str, Extraction] = {}
    try:
        for name, source in sources.items():
            # No variable holds the model, so that it is freed before the next one loads.
            results[name] = measure_extraction(_loaded(source), name, tested, unseen)
            if results[name].interrupted:
                return Extractions(results, interrupted=True)
    except KeyboardInterrupt:
        if not results:
            raise
        return Extractions(results, interrupted=True)
    return Extractions(results, interrupted=False)


def _loaded(source: ModelSource) -> Model:
    return source if isinstance(source, Model) else load(source)
