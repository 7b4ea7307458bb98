"""The logit lens: what the model would answer if it stopped after each layer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench import Case, Model, WorkbenchError
from workbench.toolkit import (
    Batch,
    Kind,
    MarginTask,
    Result,
    TokenLayout,
    as_prompts,
    check_count,
    check_finite,
    check_model,
    hooked,
    layers_with,
    read_sites,
    runner,
    site_name,
    table,
    to_numpy,
)

_LOGIT_ROWS = 128  # so many states go through the output head at once


@dataclass(frozen=True, eq=False, repr=False)
class Lens(Result):
    """What `wb.lens` read. Each list has an entry for each case, which holds its last position, or with `per_token`
    all of them.

    Attributes:
        margins: [case, layer] at the last position. The last layer's is the model's own.
        tokens: [position], as text.
        token_margins: [layer, position].
        top_tokens, top_probabilities: [layer, position, rank].
        cases: Empty for plain prompts, which have no margins.
        prompts: The whole text of each.
    """

    cases: list[Case]
    tokens: list[list[str]]
    token_margins: list[np.ndarray]
    top_tokens: list[np.ndarray]
    top_probabilities: list[np.ndarray]
    prompts: list[str] = field(default_factory=list, compare=False)
    _derived = ("margins",)

    @property
    def margins(self) -> np.ndarray:
        return np.stack([margins[:, -1] for margins in self.token_margins])

    def to_frame(self) -> pd.DataFrame:
        """One row for each case, layer and position, with its likeliest token. Positions count back from −1."""
        rows = []
        for case, tokens in enumerate(self.tokens):
            for (layer, position), margin in np.ndenumerate(self.token_margins[case]):
                top_token = self.top_tokens[case][layer, position, 0]
                probability = self.top_probabilities[case][layer, position, 0]
                rows.append((case, layer, position - len(tokens), tokens[position], margin, top_token, probability))
        return pd.DataFrame(rows, columns=["case", "layer", "position", "token", "margin", "top", "probability"])

    def __repr__(self) -> str:
        by_layer = self.to_frame().query("position == -1").groupby("layer")
        mean_margins = by_layer["margin"].mean().round(2)
        commonest = by_layer["top"].agg(lambda tokens: repr(str(tokens.mode()[0])))
        frame = pd.DataFrame({"margin": mean_margins, "top token": commonest}).dropna(axis=1).reset_index()
        about = "the mean margin and the commonest top token" if self.cases else "the commonest top token"
        return f"After each layer, {about} over {len(self.tokens)}:\n{table(frame)}"


class _LensReading(NamedTuple):
    """One case's entry in each list of a `Lens`."""

    prompt: str
    tokens: list[str]
    margins: np.ndarray
    top_tokens: np.ndarray
    top_probabilities: np.ndarray


def lens(
    model: Model,
    cases: Any,
    *,
    top: int = 5,
    per_token: bool | None = None,
    metric: Callable[[Tensor, Case], Tensor] | None = None,
) -> Lens:
    """Reads the stream after each layer through the final norm and the output head. It returns each case's margin (or
    `metric`) and the `top` tokens there.

        wb.plot(wb.lens(model, wb.Case("The keys to the cabinet", "are", "is")))

    Plain prompts work too, and have no margin. `per_token` reads every position and not only the last; it is on by
    default for a single case.
    """
    check_model(model)
    top = min(check_count("top", top), model.encoder.vocabulary)
    sites = [site_name(layer, Kind.RESID_POST) for layer in layers_with(model, Kind.RESID_POST)]
    if len(sites) < model.n_layers:
        raise WorkbenchError(f"Some layers of {model.name} have no stream to read. wb.probe reads those that do.")
    prompts = as_prompts(cases)
    if prompts:
        task = None
        sequences = [model.encoder.prompt(prompt) for prompt in prompts]
    else:
        task = MarginTask(model, cases, metric)
        sequences = task.sequences
    if per_token is None:
        per_token = len(sequences) == 1

    def read_batch(batch: Batch) -> list[_LensReading]:
        states = _final_states(model, batch, sites)
        readings = []
        for place, row in enumerate(batch.rows):
            nodes = batch.nodes[place] if per_token else batch.nodes[place][-1:]
            texts = model.encoder.sequence_texts(sequences[row].ids)
            if task is None:
                margins = np.full((len(sites), len(nodes)), np.nan)
            else:
                margins = _read_margins(task, _only_row(batch, place), nodes, states)
            top_tokens, probabilities = _read_top_tokens(model, states[:, nodes], top)
            readings.append(_LensReading("".join(texts), texts[-len(nodes) :], margins, top_tokens, probabilities))
        return readings

    readings = runner.collect(model, sequences, read_batch, cache=0 if per_token else None, label="Reading the layers")
    return Lens(
        cases=[] if task is None else task.cases,
        tokens=[reading.tokens for reading in readings],
        token_margins=[reading.margins for reading in readings],
        top_tokens=[reading.top_tokens for reading in readings],
        top_probabilities=[reading.top_probabilities for reading in readings],
        prompts=[reading.prompt for reading in readings],
    )


def _final_states(model: Model, batch: Batch, sites: list[str]) -> Tensor:
    """[layer, node, width]. Each stream takes the place of the last one, so the model itself does what comes after."""
    last_layer = model.n_layers - 1
    with runner.saving_streams(model, [last_layer]) as saved:
        streams = read_sites(model, batch, sites)

    def substitute(stream: Tensor, value: Tensor, layout: TokenLayout) -> Tensor:
        return stream

    states = []
    for site in sites:
        with hooked(model, {sites[-1]: partial(substitute, streams.pop(site))}):
            states.append(runner.forward(model, batch, resume=saved[last_layer]))
    return torch.stack(states)


def _only_row(batch: Batch, place: int) -> Batch:
    """The same pass, with only one of its sequences to be read."""
    return replace(batch, rows=[batch.rows[place]], nodes=[batch.nodes[place]], paths=[batch.paths[place]])


def _read_margins(task: MarginTask, batch: Batch, nodes: Tensor, states: Tensor) -> np.ndarray:
    """[layer, position], for a batch of one row. Answers that part at several tokens have one only at the last."""
    has_branches = bool(task.sequences[batch.rows[0]].branches)
    margins = np.full((len(states), len(nodes)), np.nan)
    for layer, layer_states in enumerate(states):
        margins[layer, -1] = float(task.objective(batch, layer_states))
        if has_branches:
            continue
        for position, node in enumerate(nodes[:-1]):
            everywhere = layer_states[node].expand_as(layer_states)  # as the objective reads the last node
            margins[layer, position] = float(task.objective(batch, everywhere))
    return margins


def _read_top_tokens(model: Model, states: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest tokens and their probabilities, as [layer, position, rank], from [layer, position, width]."""
    ids, probabilities = [], []
    for chunk in states.flatten(0, 1).split(_LOGIT_ROWS):
        best = check_finite(runner.logits(model, chunk)).softmax(1).topk(count)
        ids += best.indices.flatten().tolist()
        probabilities.append(best.values)
    shape = (*states.shape[:2], count)
    tokens = np.array(model.encoder.token_labels(ids), dtype=object)
    return tokens.reshape(shape), to_numpy(torch.cat(probabilities)).reshape(shape)
