"""Activations as plain tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.cases.tables import CASE_SUFFIXES
from workbench.cases.text import names_a_path
from workbench.hooks.layout import TokenLayout, Tracker, hooks_in
from workbench.measure.margins import case_sequences
from workbench.model.hooking import hooked
from workbench.model.model import Model, check_model
from workbench.model.sites import check_sites, find_site, site_kind, site_layer, site_module
from workbench.model.structure import Kind
from workbench.running import runner
from workbench.running.packing import Batch, Tokens
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import check_finite


def activations(
    model: Model, prompts: Any, sites: str | Iterable[str], *, position: int | str = -1
) -> dict[str, Tensor]:
    """For each site, a float32 CPU tensor [case, ...] with one token's activation from each case or prompt.

        features = wb.activations(model, cases, "blocks.9.hook_resid_post")["blocks.9.hook_resid_post"]

    By default the token is the one that predicts the answer: a prompt's last, or the last that a case's two answers
    share. `position` chooses another by its number, or by a piece of text, which means the last token that overlaps it.
    With "all", the tensor is [token, ...]: one prompt's tokens, then the next one's.
    """
    check_model(model)
    names = check_sites(model, sites)
    sequences = any_sequences(model, prompts)
    positions = _chosen_positions(model, sequences, position)
    n_chosen = sum(map(len, positions))
    destinations = torch.arange(n_chosen).split([len(chosen) for chosen in positions])
    longest = max(len(sequence.ids) for sequence in sequences)
    earliest = min(int(chosen[0]) for chosen in positions)

    tensors: dict[str, Tensor] = {}
    for batch, by_site in iter_activations(model, sequences, names, cache=earliest):
        nodes = [path[positions[row] - batch.cached] for row, path in zip(batch.rows, batch.nodes, strict=True)]
        into = torch.cat([destinations[row] for row in batch.rows])
        for name, value in by_site.items():
            chosen = check_finite(value.index_select(0, torch.cat(nodes).to(value.device)).float().cpu())
            if site_kind(name) == Kind.PATTERN:  # every pass gets the keys of the longest sequence
                chosen = F.pad(chosen[..., : batch.layout.ids.shape[1]], (0, longest - batch.layout.ids.shape[1]))
            if name not in tensors:
                tensors[name] = torch.empty(n_chosen, *chosen.shape[1:])
            tensors[name].index_copy_(0, into, chosen)
    return tensors


def _chosen_positions(model: Model, sequences: list[Tokens], position: Any) -> list[Tensor]:
    """The positions to read in each sequence."""
    selection = model.select(position)
    lengths = torch.tensor([len(sequence.ids) for sequence in sequences])
    if selection.everything:
        return [torch.arange(length) for length in lengths.tolist()]
    if selection.texts:
        return [torch.tensor(selection.find_texts(own.ids[: own.prompt_length])[-1:]) for own in sequences]
    if len(selection.numbers) != 1:
        raise WorkbenchError(
            f"position must be one whole number, text from the prompts, or 'all', not {position!r}. "
            "For more, use model.record."
        )
    targets = selection.targets(lengths)
    for row, (target, length) in enumerate(zip(targets[:, 0].tolist(), lengths.tolist(), strict=True)):
        if target >= length:
            raise WorkbenchError(f"Case {row + 1} has {length} tokens, so it has no position {position}.")
    return list(targets)


def any_sequences(model: Model, prompts: Any) -> list[Tokens]:
    """Cases in any form, or prompts: strings and lists of messages."""
    return [model.encoder.prompt(prompt) for prompt in as_prompts(prompts)] or case_sequences(model, prompts)


def as_prompts(given: Any) -> list[Any]:
    """The prompts as a list, or an empty one if these are cases."""
    if isinstance(given, str) and given.lower().endswith(CASE_SUFFIXES) and names_a_path(given):
        return []
    if _is_prompt(given):
        return [given]
    if isinstance(given, list | tuple) and all(map(_is_prompt, given)):
        return list(given)
    return []


def _is_prompt(item: Any) -> bool:
    is_messages = isinstance(item, list) and bool(item) and isinstance(item[0], Mapping) and "role" in item[0]
    return isinstance(item, str) or is_messages


class _HasAll(Exception):
    """Ends a pass early."""


def read_sites(
    model: Model, batch: Batch, names: Iterable[str], resume: runner.Resume | None = None
) -> dict[str, Tensor]:
    """One batch's [batch, token, ...] activations at some sites, in the order in which they run.

    The pass stops once it has them all, unless that would keep another block's hooks from firing.
    """
    names = list(dict.fromkeys(names))
    may_stop = _may_stop_after(model, names)
    by_site: dict[str, Tensor] = {}

    def keep(name: str, value: Tensor, layout: TokenLayout) -> None:
        by_site[name] = value
        if may_stop and len(by_site) == len(names):
            raise _HasAll

    with hooked(model, {name: partial(keep, name) for name in names}, reads=True), suppress(_HasAll):
        runner.forward(model, batch, resume=resume)
    return by_site


def _may_stop_after(model: Model, names: list[str]) -> bool:
    """Whether all other hooks on the model lie in blocks before the last of these sites."""
    layers = [site_layer(name) for name in names]
    if None in layers:
        return False
    earlier_blocks = model.structure.blocks[: max(layer or 0 for layer in layers)]
    earlier = {id(hook) for path in earlier_blocks for hook in hooks_in(model.hf.get_submodule(path))}
    return all(id(hook) in earlier or isinstance(hook, Tracker) for hook in hooks_in(model.hf))


def sharing_for(names: Iterable[str]) -> runner.Sharing:
    """An attention pattern needs padded rows, in which a key's column is its position."""
    return "none" if any(site_kind(name) == Kind.PATTERN for name in names) else "all"


def iter_activations(
    model: Model, sequences: Sequence[Tokens], names: Sequence[str], *, cache: int = 0, label: str | None = "Recording"
) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
    """Each batch, with its [node, ...] activations at the sites. Blocks after the last site do not run."""
    read = partial(read_sites, model, names=names)
    for batch, by_site in runner.run(model, sequences, read, share=sharing_for(names), cache=cache, label=label):
        for name, value in by_site.items():
            if value.shape[:2] != batch.layout.ids.shape:
                raise WorkbenchError(
                    f"{name!r} is not laid out by token. Use a site from model.sites, or model.record."
                )
        yield batch, {name: value.flatten(0, 1) for name, value in by_site.items()}


def token_activations(model: Model, sequences: Sequence[Tokens], names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield (site, float32 [token, ...]) by batch. A sequence's first token is skipped, unless it is the only one.

    A few neurons are enormous on the first token, whatever it is, and would swamp any average.
    """
    for batch, by_site in iter_activations(model, sequences, names):
        nodes = torch.cat([path[1:] if len(path) > 1 else path for path in batch.nodes])
        for name, value in by_site.items():
            yield name, check_finite(value[nodes].float())


def where_run(model: Model, name: str, tokens: Tensor, units: list[int] | slice) -> Tensor:
    """For some units of a site's [token, unit, ...], where each ran: an expert's neurons run only on its tokens."""
    if find_site(model, name).side != "neurons":
        return torch.ones(len(tokens), *[1] * (tokens.ndim - 1), dtype=torch.bool)
    by_expert = tokens.unflatten(1, (site_module(model, name).num_experts, -1))
    expert_of_unit = torch.arange(tokens.shape[1])[units] // by_expert.shape[2]
    return by_expert.any(2).cpu()[:, expert_of_unit]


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
    for batch, by_site in iter_activations(model, sequences, list(units)):
        nodes = torch.cat(batch.nodes)
        slot_of_node = torch.cat([slots[row] for row in batch.rows])
        for name, value in by_site.items():
            tokens = check_finite(value[nodes].float())
            chosen = tokens[:, units[name]].cpu().double()
            has_run = where_run(model, name, tokens, units[name]).double()
            if name not in sums:
                sums[name] = chosen.new_zeros(count, *chosen.shape[1:])
                counts[name] = has_run.new_zeros(count, *has_run.shape[1:])
            sums[name].index_add_(0, slot_of_node, chosen)
            counts[name].index_add_(0, slot_of_node, has_run)

    first_counted = 1 if any(numbers.any() for numbers in slots) else 0
    means = {}
    for name in sums:
        overall = sums[name][first_counted:].sum(0) / counts[name][first_counted:].sum(0).clamp(min=1)
        means[name] = (sums[name] / counts[name]).where(counts[name] > 0, overall).float()
    return means
