"""`wb.compare`: quality, size and speed of several models, side by side."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench import Model, WorkbenchError, generate, read_cases
from workbench.studies.pruning import judging
from workbench.studies.pruning.speed import measure_speeds
from workbench.studies.pruning.texts import count_tokens, fitting_context, read_domains
from workbench.toolkit import (
    ByModel,
    Cases,
    MarginTask,
    Prompt,
    Text,
    Tokens,
    check_count,
    divergences,
    perplexity_of,
    same_vocabulary,
    table,
)


class OnText(NamedTuple):
    """One model on one text. All but the perplexity need the first model's vocabulary, and are None without it."""

    perplexity: float
    rise: float | None  # its perplexity divided by the first model's
    kl: float | None
    agreement: float | None
    tokens: int  # how many were predicted


class Harm(NamedTuple):
    """The rise in one model's perplexity, over the texts."""

    rise: float  # the geometric mean, in which each text counts the same
    worst: str
    worst_rise: float


class Measures(NamedTuple):
    """The measurements of one model, on all the texts together. One that was not taken is None."""

    perplexity: float
    kl: float | None  # KL(first model ‖ this one), in nats a token
    agreement: float | None  # how often its top token is the first model's
    accuracy: float | None
    parameters: int
    bytes: int
    prefill_speed: float | None  # tokens a second
    decode_speed: float | None


# How each of the measures is printed: its title and its format.
_COLUMNS = {
    "perplexity": ("perplexity", ",.2f"),
    "kl": ("KL", ".3f"),
    "agreement": ("same top token", ".1%"),
    "accuracy": ("accuracy", ".1%"),
    "parameters": ("parameters", ","),
    "bytes": ("bytes", ","),
    "prefill_speed": ("prefill/s", ",.0f"),
    "decode_speed": ("decode/s", ",.1f"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(ByModel[Measures]):
    """What `wb.compare` measured. `result[name]` is one model's measures, and the first model is the reference.

    Attributes:
        models: By name: .perplexity, .kl, .agreement, .accuracy, .parameters, .bytes, .prefill_speed, .decode_speed.
        n_tokens: How many tokens the first model was scored on.
        texts: By model, then by text: .perplexity, .rise, .kl and .agreement.
        by_text: Returns those as a table.
        harm: By model: its mean .rise in perplexity, .worst text and .worst_rise.
        prompts: What each model was asked.
        replies: By model, one for each prompt.
        overlaps: (model, text) wherever a model was calibrated or trained on that text.
    """

    models: dict[str, Measures]
    n_tokens: int
    timing_spread: float | None  # the mean relative deviation of a timing from its median
    texts: dict[str, dict[str, OnText]]
    prompts: list[Prompt]
    replies: dict[str, list[str]]
    overlaps: list[tuple[str, str]]

    _derived = ("harm",)

    @property
    def harm(self) -> dict[str, Harm]:
        """By model, for those with the first one's vocabulary."""
        harms = {}
        for name, by_text in self.texts.items():
            rises = {text: on_text.rise for text, on_text in by_text.items() if on_text.rise is not None}
            if rises:
                worst = max(rises, key=lambda text: rises[text])
                harms[name] = Harm(geometric_mean(rises.values()), worst, rises[worst])
        return harms

    def to_frame(self) -> pd.DataFrame:
        rows = [(name, *measures) for name, measures in self.models.items()]
        return pd.DataFrame(rows, columns=["model", *Measures._fields]).dropna(axis="columns", how="all")

    def by_text(self) -> pd.DataFrame:
        """A row for each model on each text."""
        rows = []
        for name, by_text in self.texts.items():
            for text, on_text in by_text.items():
                rows.append((name, text, *on_text))
        return pd.DataFrame(rows, columns=["model", "text", *OnText._fields])

    def __repr__(self) -> str:
        reference = next(iter(self.models))
        lines = [f"On {self.n_tokens:,} tokens, against {reference}:", self._measures_table()]
        if self.timing_spread is not None:
            lines.append(f"Speeds are in tokens a second. From round to round they varied by {self.timing_spread:.0%}.")
        foreign = [name for name, measures in self.models.items() if measures.kl is None]
        if foreign:
            lines.append(
                f"Another vocabulary, so perplexity counts other tokens and does not compare: {', '.join(foreign)}."
            )
        if len(self.texts[reference]) > 1:
            lines += self._text_lines(reference)
        for name, text in self.overlaps:
            lines.append(judging.describe_overlap(name, text))
        return "\n".join(lines + self._reply_lines())

    def _measures_table(self) -> str:
        columns = {"model": list(self.models)}
        for field, (title, spec) in _COLUMNS.items():
            values = [getattr(measures, field) for measures in self.models.values()]
            if any(value is not None for value in values):
                columns[title] = ["–" if value is None else format(value, spec) for value in values]
        return table(pd.DataFrame(columns))

    def _text_lines(self, reference: str) -> list[str]:
        rows = []
        for text in self.texts[reference]:
            row = [text]
            for name, by_text in self.texts.items():
                on_text = by_text[text]
                cell = f"{on_text.perplexity:,.2f}"
                if name != reference and on_text.rise is not None:
                    cell += f" ({on_text.rise:,.2f}×, {on_text.kl:.3f})"
                row.append(cell)
            rows.append(row)
        frame = pd.DataFrame(rows, columns=["text", *self.texts])
        lines = ["\nPerplexity on each text, with its rise and the KL:", table(frame)]
        for name, harm in self.harm.items():
            if name != reference:
                lines.append(
                    f"{name}: perplexity is {harm.rise:,.2f} times as high (geometric mean), and "
                    f"{harm.worst_rise:,.2f} times on the worst text, {harm.worst}."
                )
        return lines

    def _reply_lines(self) -> list[str]:
        width = max(len(name) for name in self.models)
        lines = []
        for row, prompt in enumerate(self.prompts):
            last_words = prompt if isinstance(prompt, str) else prompt[-1]["content"]
            lines.append(f"\nAfter {last_words!r}:")
            for name, replies in self.replies.items():
                lines.append(f"  {name:>{width}}: {replies[row]!r}")
        return lines


def compare(
    models: Mapping[str, Model],
    text: Text | None = None,
    *,
    cases: Cases | None = None,
    prompts: Sequence[Prompt] | None = None,
    window: int = 512,
    text_tokens: int | None = 8192,
    speed_rounds: int = 5,
) -> Comparison:
    """Measure the quality, size and speed of several models on the same texts and cases, against the first of them.
    Returns a `Comparison`.

        wb.compare({"original": model, "pruned": small}, {"news": "news.txt", "code": "program.py"})

    `text` is one text, or several by name that divide `text_tokens` equally. By default it is six bundled domains, and
    for a chat model also conversations in its template. Each model replies to `prompts`, by default three; pass [] for
    none. Speeds are medians of `speed_rounds` runs of the stock model at batch size 1. Pass 0 to skip them.
    """
    _check_models(models)
    if isinstance(prompts, str):
        raise WorkbenchError(f"prompts must be a list, as in prompts=[{prompts!r:.40}].")
    rounds = check_count("speed_rounds", speed_rounds, 0)
    window = check_count("window", window, 2)
    window = min(fitting_context(model, window) for model in models.values())
    limit = None if text_tokens is None else check_count("text_tokens", text_tokens, 2)
    domains = judging.default_domains() if text is None else read_domains(text)
    tasks = {}
    if cases is not None:
        case_list = read_cases(cases)
        tasks = {name: MarginTask(model, case_list) for name, model in models.items()}
    can_chat = _can_all_chat(list(models.values()))
    prompts = judging.choose_prompts(models.values(), prompts, as_chat=can_chat)
    overlaps = judging.find_overlaps(models, domains)

    with_chat = can_chat and text is None
    windows_for = partial(judging.domain_windows, domains=domains, window=window, tokens=limit, with_chat=with_chat)
    texts = _measure_texts(models, windows_for)
    replies = {}
    if prompts:
        for name, model in models.items():
            replies[name] = generate(model, prompts, max_new_tokens=judging.REPLY_TOKENS)
    speeds = measure_speeds(list(models.values()), rounds) if rounds else None

    measures = {}
    for index, (name, model) in enumerate(models.items()):
        on_texts = list(texts[name].values())
        tokens = [on_text.tokens for on_text in on_texts]
        measures[name] = Measures(
            perplexity=math.exp(fmean([math.log(on_text.perplexity) for on_text in on_texts], tokens)),
            kl=_mean_over_tokens(on_texts, "kl"),
            agreement=_mean_over_tokens(on_texts, "agreement"),
            accuracy=float(tasks[name].measure().success.mean()) if tasks else None,
            parameters=model.n_parameters,
            bytes=sum(weight.nbytes for weight in model.hf.parameters()),
            prefill_speed=None if speeds is None else float(np.median(speeds.prefill[:, index])),
            decode_speed=None if speeds is None else float(np.median(speeds.decode[:, index])),
        )
    reference = next(iter(models))
    return Comparison(
        models=measures,
        n_tokens=sum(on_text.tokens for on_text in texts[reference].values()),
        timing_spread=speeds.spread() if speeds is not None and rounds > 1 else None,
        texts=texts,
        prompts=prompts,
        replies=replies,
        overlaps=overlaps,
    )


def _check_models(models: Mapping[str, Model]) -> None:
    pairs = list(models.items()) if isinstance(models, Mapping) else []
    if not pairs or not all(isinstance(name, str) and isinstance(model, Model) for name, model in pairs):
        raise WorkbenchError('Give models from wb.load by name, as in wb.compare({"original": model, "small": small}).')


def _can_all_chat(models: list[Model]) -> bool:
    """Whether each has a chat template, or else the vocabulary of a first model that has one."""
    reference = models[0]
    if not judging.bundled_conversations(reference):
        return False
    return all(same_vocabulary(reference, model) or judging.bundled_conversations(model) for model in models)


def _measure_texts(
    models: Mapping[str, Model], windows_for: Callable[[Model], dict[str, list[Tokens]]]
) -> dict[str, dict[str, OnText]]:
    """By model, then by text. The models with the first one's vocabulary all read its windows."""
    reference = next(iter(models.values()))
    alike = {name: model for name, model in models.items() if same_vocabulary(reference, model)}
    texts: dict[str, dict[str, OnText]] = {name: {} for name in models}
    for text, windows in windows_for(reference).items():
        fits = divergences(list(alike.values()), windows, f"Comparing on {text}")
        for name, fit in zip(alike, fits, strict=True):
            if not math.isfinite(fit.loss):
                raise WorkbenchError(f"The model {name!r} gave NaN or infinity. Load it in bfloat16 or float32.")
            texts[name][text] = OnText(
                perplexity=fit.perplexity,
                rise=fit.perplexity / fits[0].perplexity,
                kl=fit.kl,
                agreement=fit.agreement,
                tokens=_count_predicted(windows),
            )
    for name, model in models.items():
        if name in alike:
            continue
        for text, windows in windows_for(model).items():
            perplexity = float(perplexity_of(model, windows))
            texts[name][text] = OnText(perplexity, rise=None, kl=None, agreement=None, tokens=_count_predicted(windows))
    return texts


def _count_predicted(windows: list[Tokens]) -> int:
    """All tokens but each window's first."""
    return count_tokens(windows) - len(windows)


def _mean_over_tokens(on_texts: list[OnText], field: str) -> float | None:
    values = [getattr(on_text, field) for on_text in on_texts]
    if None in values:
        return None
    return fmean(values, [on_text.tokens for on_text in on_texts])
