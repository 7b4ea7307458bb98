"""`wb.compare`: quality, size and speed of several models, side by side."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.core.tokens import Tokens
from workbench.inputs.cases import Prompt, check_prompt
from workbench.inputs.domains import read_domains
from workbench.inputs.reading import Cases, read_cases
from workbench.inputs.text import Text
from workbench.loading.model import Model
from workbench.measure.divergence import divergences, same_vocabulary
from workbench.measure.generation import generate
from workbench.measure.margins import MarginTask
from workbench.measure.perplexity import perplexity_of
from workbench.measure.windows import count_tokens
from workbench.pruning import judging
from workbench.pruning.speed import speeds
from workbench.support.errors import WorkbenchError, check_count
from workbench.support.results import ByModel, table

REPLY_TOKENS = 24


class OnText(NamedTuple):
    """One model on one text. All but the perplexity need the first model's vocabulary, and are None without it."""

    perplexity: float
    rise: float | None  # its perplexity divided by the first model's
    kl: float | None
    agreement: float | None
    tokens: int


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
    texts: dict[str, dict[str, OnText]]  # by model, then by text
    prompts: list[Prompt]
    replies: dict[str, list[str]]  # by model, one for each prompt
    overlaps: list[tuple[str, str]]  # (model, text) where the model was calibrated or trained on that text

    _derived = ("harm",)

    @property
    def harm(self) -> dict[str, Harm]:
        """By model, for those with the first one's vocabulary."""
        found = {}
        for name, own in self.texts.items():
            if rises := {text: each.rise for text, each in own.items() if each.rise is not None}:
                worst = max(rises, key=rises.__getitem__)
                found[name] = Harm(geometric_mean(rises.values()), worst, rises[worst])
        return found

    def to_frame(self) -> pd.DataFrame:
        rows = [(name, *measures) for name, measures in self.models.items()]
        return pd.DataFrame(rows, columns=["model", *Measures._fields]).dropna(axis="columns", how="all")

    def by_text(self) -> pd.DataFrame:
        """A row for each model on each text."""
        rows = [(name, text, *each) for name, own in self.texts.items() for text, each in own.items()]
        return pd.DataFrame(rows, columns=["model", "text", *OnText._fields])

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
        lines += [*self._describe_texts(), *(judging.describe_overlap(*pair) for pair in self.overlaps)]
        for row, prompt in enumerate(self.prompts):
            width = max(map(len, self.replies))
            lines.append(f"\nAfter {prompt if isinstance(prompt, str) else prompt[-1]['content']!r}:")
            lines += [f"  {name:>{width}}: {replies[row]!r}" for name, replies in self.replies.items()]
        return "\n".join(lines)

    def _describe_texts(self) -> list[str]:
        first = next(iter(self.models))
        if len(self.texts[first]) == 1:
            return []

        def cell(name: str, each: OnText) -> str:
            alone = name == first or each.rise is None
            return f"{each.perplexity:,.2f}" + ("" if alone else f" ({each.rise:,.2f}×, {each.kl:.3f})")

        rows = [[text, *(cell(name, own[text]) for name, own in self.texts.items())] for text in self.texts[first]]
        frame = pd.DataFrame(rows, columns=["text", *self.texts])
        return ["\nPerplexity on each text, with its rise and the KL:", table(frame)] + [
            f"{name}: perplexity is {harm.rise:,.2f} times as high (geometric mean), and "
            f"{harm.worst_rise:,.2f} times on the worst text, {harm.worst}."
            for name, harm in self.harm.items()
            if name != first
        ]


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
    """Measure models on the same texts and cases, against the first of them.

        wb.compare({"original": model, "pruned": small}, {"news": "news.txt", "code": "program.py"})

    `text` is one text, or several by name that divide `text_tokens` equally. By default it is six bundled domains, and
    for a chat model also conversations in its template. Each model replies to `prompts`, by default three; pass [] for
    none. Speeds are medians of `speed_rounds` runs of the stock model at batch size 1. Pass 0 to skip them.
    """
    if not isinstance(models, Mapping) or not models or not all(
        isinstance(name, str) and isinstance(model, Model) for name, model in models.items()
    ):  # fmt: skip
        raise WorkbenchError('Give models from wb.load by name, as in wb.compare({"original": model, "small": small}).')
    if isinstance(prompts, str):
        raise WorkbenchError(f"prompts must be a list, as in prompts=[{prompts!r:.40}].")
    rounds = check_count("speed_rounds", speed_rounds, 0)
    window = min(check_count("window", window, 2), *(model.encoder.context or window for model in models.values()))
    limit = None if text_tokens is None else check_count("text_tokens", text_tokens, 2)
    domains = judging.default_domains() if text is None else read_domains(text)
    listed = None if cases is None else read_cases(cases)
    tasks = {name: MarginTask(model, listed) for name, model in models.items()} if listed else {}
    first = next(iter(models.values()))
    chatty = bool(judging.conversations(first)) and all(
        same_vocabulary(first, model) or judging.conversations(model) for model in models.values()
    )

    def windows(model: Model) -> dict[str, list[Tokens]]:
        talks = judging.conversations(model) if chatty and text is None else []
        return judging.domain_windows(model, domains, window, limit, talks)

    asked = _prompts(models, prompts, chatty)
    overlaps = judging.overlaps(models, domains)
    texts = _on_texts(models, windows)
    replies = {name: generate(model, asked, max_new_tokens=REPLY_TOKENS) for name, model in models.items() if asked}
    timings = speeds(list(models.values()), rounds) if rounds else None

    rows = {}
    for index, (name, model) in enumerate(models.items()):
        own = list(texts[name].values())
        prefill, decode = (None, None) if timings is None else np.median(timings[:, index], axis=0).tolist()
        rows[name] = Measures(
            perplexity=math.exp(fmean([math.log(each.perplexity) for each in own], [each.tokens for each in own])),
            kl=_mean(own, "kl"),
            agreement=_mean(own, "agreement"),
            accuracy=float(tasks[name].measure().success.mean()) if tasks else None,
            parameters=model.n_parameters,
            bytes=sum(weight.nbytes for weight in model.hf.parameters()),
            prefill_speed=prefill,
            decode_speed=decode,
        )
    spread = None if timings is None or rounds < 2 else float(abs(timings / np.median(timings, axis=0) - 1).mean())
    n_tokens = sum(each.tokens for each in next(iter(texts.values())).values())
    return Comparison(rows, n_tokens, spread, texts, asked, replies, overlaps)


def _prompts(models: Mapping[str, Model], given: Sequence[Prompt] | None, chatty: bool) -> list[Prompt]:
    """The prompts, once every model is known to take them. A default one that some model cannot take is left out."""
    found = []
    for prompt in judging.default_prompts(chatty) if given is None else given:
        with suppress(WorkbenchError) if given is None else nullcontext():
            for model in models.values():
                model.encoder.prompt(prompt, room=REPLY_TOKENS)
            found.append(check_prompt(prompt))
    return found


def _on_texts(
    models: Mapping[str, Model], windows: Callable[[Model], dict[str, list[Tokens]]]
) -> dict[str, dict[str, OnText]]:
    first = next(iter(models.values()))
    alike = {name: model for name, model in models.items() if same_vocabulary(first, model)}
    found: dict[str, dict[str, OnText]] = {name: {} for name in models}
    for text, own in windows(first).items():
        fits = divergences(list(alike.values()), own, f"Comparing on {text}")
        for name, fit in zip(alike, fits, strict=True):
            if not math.isfinite(fit.loss):
                raise WorkbenchError(f"The model {name!r} gave NaN or infinity. Load it in bfloat16 or float32.")
            rise = fit.perplexity / fits[0].perplexity
            found[name][text] = OnText(fit.perplexity, rise, fit.kl, fit.agreement, count_tokens(own) - len(own))
    for name in (name for name in models if name not in alike):
        for text, own in windows(models[name]).items():
            perplexity = float(perplexity_of(models[name], own))
            found[name][text] = OnText(perplexity, None, None, None, count_tokens(own) - len(own))
    return found


def _mean(texts: list[OnText], field: str) -> float | None:
    """Over all the tokens of the texts."""
    values = [getattr(each, field) for each in texts]
    return None if None in values else fmean(values, [each.tokens for each in texts])
