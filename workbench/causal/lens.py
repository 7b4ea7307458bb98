"""The logit lens: what the model would answer if it stopped after each layer."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.causal.activations import are_prompts
from workbench.core import runner
from workbench.core.hooks import hooked
from workbench.core.packing import Batch
from workbench.core.sites import layers_with, site_name
from workbench.core.structure import RESID_POST
from workbench.core.tensors import check_finite, to_numpy
from workbench.inputs.cases import Case
from workbench.loading.model import Model, check_model
from workbench.measure.margins import MarginTask, Metric
from workbench.support.errors import WorkbenchError, check_count
from workbench.support.results import Result, table


@dataclass(frozen=True, eq=False, repr=False)
class Lens(Result):
    """Each list has an entry for each case. Its positions are the last one alone, or with `per_token` all of them."""

    cases: list[Case]  # empty for plain prompts, which have no margins
    tokens: list[list[str]]  # [position]
    token_margins: list[np.ndarray]  # [layer, position]
    top_tokens: list[np.ndarray]  # [layer, position, rank]
    top_probabilities: list[np.ndarray]
    prompts: list[str] = field(default_factory=list, compare=False)  # whole, for a figure's labels
    _derived = ("margins",)

    @property
    def margins(self) -> np.ndarray:
        """[case, layer]: at the token that predicts the answer. The last layer's is the model's own margin."""
        return np.stack([own[:, -1] for own in self.token_margins])

    def to_frame(self) -> pd.DataFrame:
        """One row for each case, layer and position, with its likeliest token."""
        parts = zip(self.tokens, self.token_margins, self.top_tokens, self.top_probabilities, strict=True)
        rows = [
            (case, layer, at - len(tokens), tokens[at], margin, top[layer, at, 0], chances[layer, at, 0])
            for case, (tokens, margins, top, chances) in enumerate(parts)
            for (layer, at), margin in np.ndenumerate(margins)
        ]
        return pd.DataFrame(rows, columns=["case", "layer", "position", "token", "margin", "top", "probability"])

    def __repr__(self) -> str:
        last = self.to_frame().query("position == -1").groupby("layer")
        frame = pd.DataFrame({"margin": last["margin"].mean().round(2), "top token": last["top"].agg(_commonest)})
        about = "the mean margin and the commonest top token" if self.cases else "the commonest top token"
        return f"After each layer, {about} over {len(self.tokens)}:\n{table(frame.dropna(axis=1).reset_index())}"


def _commonest(tokens: pd.Series) -> str:
    return repr(str(tokens.mode()[0]))


def lens(
    model: Model, cases: Any, *, top: int = 5, per_token: bool | None = None, metric: Metric | None = None
) -> Lens:
    """Read the stream after each layer through the final norm and the output head.

        wb.plot(wb.lens(model, wb.Case("The keys to the cabinet", "are", "is")))

    It gives each case's margin (or `metric`), and the `top` tokens. Plain prompts work too, and have no margin.
    `per_token` reads every position and not only the last; it is on by default for a single case.
    """
    check_model(model)
    top = min(check_count("top", top), model.encoder.vocabulary)
    sites = [site_name(layer, RESID_POST) for layer in layers_with(model, RESID_POST)]
    if len(sites) < model.n_layers:
        raise WorkbenchError(f"Some layers of {model.name} have no stream to read. wb.probe reads those that do.")
    prompts = are_prompts(cases)
    task = None if prompts else MarginTask(model, cases, metric)
    sequences = task.sequences if task else [model.encoder.prompt(prompt) for prompt in prompts]
    per_token = len(sequences) == 1 if per_token is None else per_token
    rows: dict[int, tuple[Any, ...]] = {}

    def work(batch: Batch) -> None:
        states = _final_states(model, batch, sites)
        for place, row in enumerate(batch.rows):
            nodes = batch.nodes[place][0 if per_token else -1 :]
            texts = model.encoder.sequence_texts(sequences[row].ids)
            tokens = texts[-len(nodes) :]
            margins = _margins(task, batch, place, nodes, states) if task else np.full((len(sites), len(nodes)), np.nan)
            rows[row] = (tokens, margins, *_top(model, states[:, nodes], top), "".join(texts))

    for _ in runner.run(model, sequences, work, cache=0 if per_token else None, label="Reading the layers"):
        pass
    return Lens(task.cases if task else [], *map(list, zip(*(rows[row] for row in sorted(rows)), strict=True)))


def _final_states(model: Model, batch: Batch, sites: list[str]) -> Tensor:
    """[layer, node, width]. Each stream takes the place of the last one, so the model itself does what comes after."""
    with runner.saving_streams(model, [model.n_layers - 1]) as saved:
        streams = runner.read_sites(model, batch, sites)
    states = []
    for site in sites:
        with hooked(model, {sites[-1]: partial(lambda stream, value, layout: stream, streams.pop(site))}):
            states.append(runner.forward(model, batch, resume=saved[model.n_layers - 1]))
    return torch.stack(states)


def _margins(task: MarginTask, batch: Batch, place: int, nodes: Tensor, states: Tensor) -> np.ndarray:
    """[layer, position]. Answers that part at several tokens have a margin only at the last position."""
    own = slice(place, place + 1)
    alone = replace(batch, rows=batch.rows[own], nodes=batch.nodes[own], paths=batch.paths[own])
    found = np.full((len(states), len(nodes)), np.nan)
    for layer, state in enumerate(states):
        found[layer, -1] = float(task.objective(alone, state))
        for at, node in enumerate(nodes[:-1] if not task.sequences[batch.rows[place]].branches else ()):
            found[layer, at] = float(task.objective(alone, state[node].expand_as(state)))
    return found


def _top(model: Model, states: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    found = [
        check_finite(runner.logits(model, part)).softmax(1).topk(count) for part in states.flatten(0, 1).split(128)
    ]
    chances, ids = (torch.cat(each).view(*states.shape[:2], count) for each in zip(*found, strict=True))
    labels = np.array(model.encoder.token_labels(ids.flatten().tolist()), dtype=object)
    return labels.reshape(ids.shape), to_numpy(chances)
