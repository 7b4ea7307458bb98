"""Activations as plain tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from workbench.core import runner
from workbench.core.packing import Batch
from workbench.core.positions import Selection
from workbench.core.sites import check_sites, find_site
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.inputs.tables import CASE_SUFFIXES
from workbench.inputs.text import names_a_path
from workbench.loading.model import Model, check_model
from workbench.measure.margins import case_sequences
from workbench.support.errors import WorkbenchError


def activations(
    model: Model, prompts: Any, sites: str | Iterable[str], *, position: int | Literal["all"] = -1
) -> dict[str, Tensor]:
    """For each site, a float32 CPU tensor [case, ...] with one token's activation from each case or prompt.

        features = wb.activations(model, cases, "blocks.9.hook_resid_post")["blocks.9.hook_resid_post"]

    By default the token is the one that predicts the answer: a prompt's last, or the last that a case's two answers
    share. `position` chooses another. With "all", the tensor is [token, ...]: one prompt's tokens, then the next one's.
    """
    check_model(model)
    names = check_sites(model, sites)
    sequences = any_sequences(model, prompts)
    lengths = torch.tensor([len(sequence.ids) for sequence in sequences])
    places = _places(lengths, position)
    rows = torch.arange(sum(map(len, places))).split([len(own) for own in places])
    found: dict[str, Tensor] = {}
    for batch, seen in iter_activations(model, sequences, names, cache=min(int(own[0]) for own in places)):
        nodes = torch.cat([path[places[row] - batch.cached] for row, path in zip(batch.rows, batch.nodes, strict=True)])
        into = torch.cat([rows[row] for row in batch.rows])
        for name, value in seen.items():
            if name not in found:
                found[name] = torch.empty(int(rows[-1][-1]) + 1, *value.shape[1:])
            found[name].index_copy_(0, into, check_finite(value.index_select(0, nodes.to(value.device)).float().cpu()))
    return found


def _places(lengths: Tensor, position: Any) -> list[Tensor]:
    """The positions to read in each sequence."""
    selection = Selection(position)
    if selection.everything:
        return [torch.arange(length) for length in lengths.tolist()]
    if len(selection.numbers) != 1:
        raise WorkbenchError(
            f"position must be one whole number or 'all', not {position!r}. For more, use model.record."
        )
    places = selection.targets(lengths)
    if (beyond := places[:, 0] >= lengths).any():
        row = int(beyond.nonzero()[0])
        raise WorkbenchError(f"Case {row + 1} has {int(lengths[row])} tokens, so it has no position {position}.")
    return list(places)


def any_sequences(model: Model, prompts: Any) -> list[Tokens]:
    """Cases in any form, or prompts: strings and lists of messages."""
    return [model.encoder.prompt(prompt) for prompt in are_prompts(prompts)] or case_sequences(model, prompts)


def are_prompts(prompts: Any) -> list[Any]:
    """The prompts as a list, or an empty one if these are cases."""

    def is_messages(item: Any) -> bool:
        return isinstance(item, list) and bool(item) and isinstance(item[0], Mapping) and "role" in item[0]

    if isinstance(prompts, str) and prompts.lower().endswith(CASE_SUFFIXES) and names_a_path(prompts):
        return []
    if isinstance(prompts, str) or is_messages(prompts):
        prompts = [prompts]
    if isinstance(prompts, list | tuple) and prompts and all(isinstance(p, str) or is_messages(p) for p in prompts):
        return list(prompts)
    return []


def iter_activations(
    model: Model, sequences: Sequence[Tokens], names: Sequence[str], *, cache: int = 0, label: str | None = "Recording"
) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
    """Each batch, with its [node, ...] activations at the sites. Blocks after the last site do not run."""
    work = partial(runner.read_sites, model, names=names)
    for batch, seen in runner.run(model, sequences, work, cache=cache, label=label):
        for name, value in seen.items():
            if value.shape[:2] != batch.layout.ids.shape:
                raise WorkbenchError(
                    f"{name!r} is not laid out by token. Use a site from model.sites, or model.record."
                )
        yield batch, {name: value.flatten(0, 1) for name, value in seen.items()}


def token_activations(model: Model, sequences: Sequence[Tokens], names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield (site, float32 [token, ...]) by batch. A sequence's first token is skipped, unless it is the only one.

    A few neurons are enormous on the first token, whatever it is, and would swamp any average.
    """
    for batch, seen in iter_activations(model, sequences, names):
        nodes = torch.cat([path[1:] if len(path) > 1 else path for path in batch.nodes])
        for name, value in seen.items():
            yield name, check_finite(value[nodes].float())


def running(model: Model, name: str, tokens: Tensor, units: list[int] | slice) -> tuple[Tensor, Tensor]:
    """Some units of [token, unit, ...] on the CPU, and where each ran: an expert's neurons run only on its tokens."""
    site, ran = find_site(model, name), torch.ones(len(tokens), *[1] * (tokens.ndim - 1), dtype=torch.bool)
    if site.side == "neurons":
        by_expert = tokens.unflatten(1, (site.module.num_experts, -1))
        ran = by_expert.any(2).cpu()[:, torch.arange(tokens.shape[1])[units] // by_expert.shape[2]]
    return tokens[:, units].cpu(), ran


def slot_means(
    model: Model,
    sequences: Sequence[Tokens],
    slots: Sequence[Tensor],
    count: int,
    units: Mapping[str, list[int] | slice],
) -> dict[str, Tensor]:
    """At each site, the [slot, unit, ...] means of some units. `slots` numbers each token, below `count`.

    A slot that no token has gets the mean over all slots but the first, which is for sequences' first tokens.
    """
    sums: dict[str, Tensor] = {}
    counts: dict[str, Tensor] = {}
    for batch, seen in iter_activations(model, sequences, list(units)):
        nodes, into = torch.cat(batch.nodes), torch.cat([slots[row] for row in batch.rows])
        for name, value in seen.items():
            tokens, ran = running(model, name, check_finite(value[nodes].float()), units[name])
            for totals, each in ((sums, tokens.double()), (counts, ran.double())):
                totals.setdefault(name, each.new_zeros(count, *each.shape[1:])).index_add_(0, into, each)
    rest = slice(int(any(own.any() for own in slots)), None)
    overall = {name: own[rest].sum(0) / counts[name][rest].sum(0).clamp(min=1) for name, own in sums.items()}
    return {name: (own / counts[name]).where(counts[name] > 0, overall[name]).float() for name, own in sums.items()}


def mean_squares(model: Model, sequences: Sequence[Tokens], names: Sequence[str]) -> dict[str, Tensor]:
    """The mean of the squared activation at each site, over `token_activations`."""
    sums: dict[str, Any] = dict.fromkeys(names, 0.0)
    for name, value in token_activations(model, sequences, names):
        sums[name] += value.square().sum(0).cpu().double()
    count = sum(max(len(sequence.ids) - 1, 1) for sequence in sequences)
    return {name: (total / count).float() for name, total in sums.items()}
