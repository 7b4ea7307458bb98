"""`wb.extraction`: the chance that sampling reproduces a text (Hayes et al., 2025; Cooper et al., 2025).

Given a window's prefix, the chance of its exact suffix is the product of its tokens' probabilities under the decoding
rule. One teacher-forced pass gives that, so nothing is sampled.
"""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench import Model, WorkbenchError, data_path
from workbench.studies.memorization.report import Extraction, Settings, passage_starts
from workbench.studies.memorization.windows import Window, cut_windows
from workbench.toolkit import (
    Batch,
    Text,
    check_choice,
    check_count,
    check_finite,
    check_model,
    check_number,
    divisible,
    followed_by,
    progress,
    read_text,
    runner,
    source_name,
)

_GROUP = 24  # windows that are tokenised and scored at a time. Ctrl-C keeps the groups that are finished
_LOGIT_ROWS = 64  # tokens whose logits are held at a time, as decoding makes several copies of them
_CONTROL_STRIDE = 50  # tokens; the built-in control text has its own stride, as the user's may not suit its length


@divisible
def extraction(
    model: Model,
    text: Text,
    *,
    prefix: int = 50,
    suffix: int = 50,
    stride: int = 50,
    stride_unit: str = "tokens",
    temperature: float = 1.0,
    top_k: int | None = 40,
    control: Text | bool = True,
) -> Extraction:
    """Cuts a text into windows, and returns for each the probability that the model continues its prefix with exactly
    its suffix.

        result = wb.extraction(model, "book.txt")
        result.log_probs, result.coverage(0.01)

    `prefix` and `suffix` count tokens. A window starts every `stride` "tokens" or "characters"; the paper starts one
    every 10 characters. `temperature=0` is greedy decoding, and `top_k=None` keeps every token. `control` is text that
    the model has not seen, measured in the same way: True takes an essay written for this, and False none.
    Ctrl-C returns the windows that are done.

    Offsets count characters after a file's byte-order mark is dropped and its line ends become "\n". Passages shorter
    than a window are left out.
    """
    check_model(model)
    settings = check_settings(prefix, suffix, stride, stride_unit, temperature, top_k)
    tested, unseen = read_scans(text, control, settings)
    return measure_extraction(model, source_name(model), tested, unseen)


def check_settings(
    prefix: int, suffix: int, stride: int, stride_unit: str, temperature: float, top_k: int | None
) -> Settings:
    check_choice("stride_unit", stride_unit, ("tokens", "characters"))
    if check_number("temperature", temperature) < 0:
        raise WorkbenchError(f"temperature must be 0, for greedy decoding, or more, not {temperature!r}.")
    return Settings(
        prefix=check_count("prefix", prefix),
        suffix=check_count("suffix", suffix),
        stride=check_count("stride", stride),
        stride_unit=stride_unit,
        temperature=float(temperature),
        top_k=None if top_k is None else check_count("top_k", top_k),
    )


class Scan(NamedTuple):
    """A text, and how it is to be measured."""

    passages: list[str]
    settings: Settings


def read_scans(text: Text, control: Text | bool, settings: Settings) -> tuple[Scan, Scan | None]:
    """That of the user's text, and that of the control if there is one."""
    if text is None:
        raise WorkbenchError("Give the text to test: a string, a file, a folder or a list of strings.")
    tested = Scan(read_text(text), settings)
    if control is None or control is False:
        return tested, None
    if control is True:
        essay = read_text(data_path("unseen.txt"))
        return tested, Scan(essay, replace(settings, stride=_CONTROL_STRIDE, stride_unit="tokens"))
    return tested, Scan(read_text(control), settings)


def measure_extraction(model: Model, name: str, tested: Scan, control: Scan | None) -> Extraction:
    """One model's result, under the name that it shows. Ctrl-C is raised only if no window is done."""
    _check_window_fits(model, name, tested.settings)
    _check_has_a_window(model, tested, "text")
    if control is not None:
        _check_has_a_window(model, control, "control")

    result = _measure_scan(model, name, tested, "Extraction")
    if control is None or result.interrupted:
        return result
    try:
        control_result = _measure_scan(model, name, control, "Control")
    except KeyboardInterrupt:
        return replace(result, interrupted=True)
    return replace(result, control=control_result, interrupted=control_result.interrupted)


def _check_window_fits(model: Model, name: str, settings: Settings) -> None:
    length = settings.prefix + settings.suffix
    context = model.encoder.context
    if context is not None and length > context:
        raise WorkbenchError(
            f"A window has {length} tokens, but the context of {name} holds {context}. Shorten prefix or suffix."
        )
    leading = len(model.encoder.bos_ids)
    if settings.prefix < leading:
        raise WorkbenchError(f"prefix must hold the {leading} tokens that lead every text. Raise it.")


def _check_has_a_window(model: Model, scan: Scan, what: str) -> None:
    if next(cut_windows(model, scan.passages, scan.settings), None) is not None:
        return
    longest = 0
    for passage in scan.passages:
        ids, _ = model.encoder.with_offsets(passage)
        longest = max(longest, len(ids))
    raise WorkbenchError(
        f"The {what} is shorter than one window: its longest passage has {longest} tokens, and a window has "
        f"{scan.settings.prefix} + {scan.settings.suffix}. Give a longer {what}, or a shorter prefix or suffix."
    )


class _MeasuredWindow(NamedTuple):
    """One window's entries of an `Extraction`."""

    passage: int
    start: int
    end: int
    log_prob: float
    log_prob_without_top_k: float
    greedy: bool


def _measure_scan(model: Model, name: str, scan: Scan, label: str) -> Extraction:
    windows = cut_windows(model, scan.passages, scan.settings)
    offsets = passage_starts(scan.passages)
    measured: list[_MeasuredWindow] = []
    interrupted = False
    with progress(label, sum(map(len, scan.passages)), "character") as bar:
        try:
            while group := list(islice(windows, _GROUP)):
                measured += _measure_windows(model, group, scan.settings)
                reached = int(offsets[group[-1].passage]) + group[-1].end
                bar.update(reached - bar.n)
        except KeyboardInterrupt:
            if not measured:
                raise
            interrupted = True
    return Extraction(
        model=name,
        settings=scan.settings,
        log_probs=np.array([window.log_prob for window in measured]),
        log_probs_without_top_k=np.array([window.log_prob_without_top_k for window in measured]),
        greedy=np.array([window.greedy for window in measured]),
        passages=np.array([window.passage for window in measured]),
        starts=np.array([window.start for window in measured]),
        ends=np.array([window.end for window in measured]),
        texts=scan.passages,
        control=None,
        interrupted=interrupted,
    )


def _measure_windows(model: Model, windows: list[Window], settings: Settings) -> list[_MeasuredWindow]:
    def measure_batch(batch: Batch) -> list[_MeasuredWindow]:
        hidden = runner.forward(model, batch)
        members = [windows[row] for row in batch.rows]
        states = torch.cat([hidden[nodes[-settings.suffix :]] for nodes in batch.nodes])  # those that predict a suffix
        targets = torch.tensor([window.suffix for window in members])
        by_token = _score_tokens(model, states, targets, settings)
        measured = []
        for place, window in enumerate(members):
            measured.append(
                _MeasuredWindow(
                    passage=window.passage,
                    start=window.start,
                    end=window.end,
                    log_prob=float(by_token.log_probs[place].double().sum()),
                    log_prob_without_top_k=float(by_token.log_probs_without_top_k[place].double().sum()),
                    greedy=bool(by_token.greedy[place].all()),
                )
            )
        return measured

    sequences = [followed_by(window.prefix, window.suffix) for window in windows]
    return runner.collect(model, sequences, measure_batch, share="none")


class _TokenScores(NamedTuple):
    """Each has an entry for each target token."""

    log_probs: Tensor  # under the chosen decoding
    log_probs_without_top_k: Tensor
    greedy: Tensor  # whether it is the likeliest token


def _score_tokens(model: Model, states: Tensor, targets: Tensor, settings: Settings) -> _TokenScores:
    """For [window, token] targets, from the final states that predict them. The scores have that shape, on the CPU."""
    parts = []
    for some_states, some_targets in zip(states.split(_LOGIT_ROWS), targets.flatten().split(_LOGIT_ROWS), strict=True):
        logits = runner.logits(model, some_states)
        parts.append(_apply_decoding(logits, some_targets.to(logits.device), settings))
    return _TokenScores(
        log_probs=torch.cat([part.log_probs for part in parts]).cpu().view_as(targets),
        log_probs_without_top_k=torch.cat([part.log_probs_without_top_k for part in parts]).cpu().view_as(targets),
        greedy=torch.cat([part.greedy for part in parts]).cpu().view_as(targets),
    )


def _apply_decoding(logits: Tensor, targets: Tensor, settings: Settings) -> _TokenScores:
    """The chance of each target under the decoding rule, from [token, vocabulary] logits."""
    top_logits, top_tokens = logits.max(1)
    check_finite(top_logits)
    greedy = top_tokens == targets
    if settings.temperature == 0:
        certain_or_never = greedy.float().log()
        return _TokenScores(certain_or_never, certain_or_never, greedy)

    logits = (logits - top_logits[:, None]) / settings.temperature
    target_logits = logits.gather(1, targets[:, None])[:, 0]
    without_top_k = target_logits - logits.logsumexp(1)
    if settings.top_k is None or settings.top_k >= logits.shape[1]:
        return _TokenScores(without_top_k, without_top_k, greedy)

    lowest_kept = logits.topk(settings.top_k).values[:, -1]  # tokens that tie with the k-th stay, as in transformers
    logits.masked_fill_(logits < lowest_kept[:, None], -torch.inf)
    within_top_k = target_logits - logits.logsumexp(1)
    return _TokenScores(within_top_k.where(target_logits >= lowest_kept, -torch.inf), without_top_k, greedy)
