"""The heads and neurons that write a subspace and read it.

Gradients give every unit a share, on validation pairs. The largest are then tested as a group, on held-out pairs:

- Writers are *patched*. They alone take their values on the source case, at the subspace's token. How far does the
  subspace move toward the source's?
- Readers are *frozen*. The subspace is swapped, but they keep their values from before. How much of the effect is lost?
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from workbench import Head, Model, Neuron
from workbench.studies.hypotheses.recording import nodes_at
from workbench.studies.hypotheses.swaps import Swaps
from workbench.toolkit import (
    Batch,
    Kind,
    Serialisable,
    TokenLayout,
    Unit,
    UnitIndex,
    batch_gradients,
    by_site,
    hooked,
    read_sites,
    runner,
)

GROUP_SIZES = {Head: 4, Neuron: 12}
MIN_SHARE = 0.01


@dataclass(frozen=True)
class Group(Serialisable):
    """The writers or the readers of a subspace."""

    units: list[Unit]  # those that were tested, the largest share first
    measured: float  # their share together, by a real intervention
    control: float  # the same for random units of the same sites
    shares: dict[str, float]  # by its name, the estimated share of each unit that has 1% or more


def find_writers(ranking: Swaps, test: Swaps, basis: Tensor, rng: np.random.Generator) -> Group:
    index = _index(ranking.model, range(ranking.layer))
    return _test_group(index, _estimate_writing(ranking, basis, index), partial(_patch, test, basis), rng)


def find_readers(ranking: Swaps, test: Swaps, basis: Tensor, rng: np.random.Generator) -> Group:
    index = _index(ranking.model, range(ranking.layer, ranking.model.n_layers))
    return _test_group(index, _estimate_reading(ranking, basis, index), partial(_freeze, test, basis), rng)


def _index(model: Model, layers: range) -> UnitIndex[Any]:
    kinds = [kind for kind in (Kind.HEADS, Kind.NEURONS) if any(site.endswith(kind) for site in model.sites)]
    return UnitIndex(model, *kinds, layers=layers)


def _test_group(
    index: UnitIndex[Any], shares: Tensor, measure: Callable[[list[Unit]], float], rng: np.random.Generator
) -> Group:
    columns = [column for column in shares.argsort(descending=True).tolist() if abs(shares[column]) >= MIN_SHARE]
    by_unit = {index.unit(column): float(shares[column]) for column in columns}
    units: list[Unit] = []
    for unit, share in by_unit.items():
        if share > 0 and sum(other.kind == unit.kind for other in units) < GROUP_SIZES[type(unit)]:
            units.append(unit)
    named = {str(unit): share for unit, share in by_unit.items()}
    if not units:
        return Group([], 0.0, 0.0, named)

    stand_ins = []
    for site, indexes in by_site(units).items():
        first, stop = index.columns[site].start, index.columns[site].stop
        others = rng.permutation(np.setdiff1d(np.arange(stop - first), indexes))
        stand_ins += [index.unit(first + other) for other in others[: len(indexes)]]
    return Group(units, measure(units), measure(stand_ins) if stand_ins else 0.0, named)


def _total(swaps: Swaps, work: Callable[[Batch], Any], label: str) -> Any:
    return runner.total(swaps.model, swaps.task.sequences, work, label=label)


def _share(part: Any, whole: float) -> Any:
    return part / whole if whole else 0.0 * part


# Writing


def _read_sources(swaps: Swaps, sites: list[str]) -> list[dict[str, Tensor]]:
    """For each pair, the source's activations at the swapped token."""

    def read(batch: Batch) -> list[dict[str, Tensor]]:
        values = read_sites(swaps.model, batch, sites)
        at_last = {site: value.flatten(0, 1)[batch.last].cpu() for site, value in values.items()}
        return [{site: by_row[place] for site, by_row in at_last.items()} for place in range(len(batch.rows))]

    return runner.collect(swaps.model, swaps.source_tokens, read)


def _with_source_values(
    swaps: Swaps, batch: Batch, values: list[dict[str, Tensor]], site: str, by_node: Tensor
) -> Tensor:
    """A copy of the [node, ...] activations, in which each pair's token has those of its source."""
    changed = by_node.clone()
    for place, row in enumerate(batch.rows):
        changed[nodes_at(batch, place, swaps.positions[row])] = values[row][site].to(by_node)
    return changed


def _states(swaps: Swaps, batch: Batch, stream: Tensor) -> Tensor:
    """[row, d_model], from the [batch, token, d_model] stream at the swaps' site."""
    nodes = [int(nodes_at(batch, place, swaps.positions[row])[0]) for place, row in enumerate(batch.rows)]
    return stream.flatten(0, 1)[nodes].float().cpu()


def _estimate_writing(swaps: Swaps, basis: Tensor, index: UnitIndex[Any]) -> Tensor:
    """[column]: the part of the way from the base's coordinates to the source's that each unit would cover."""
    source_values = _read_sources(swaps, index.sites)

    def attribute(batch: Batch) -> tuple[Tensor, float]:
        streams: list[Tensor] = []

        def progress_along_the_way(batch: Batch, hidden: Tensor) -> Tensor:
            coordinates = _states(swaps, batch, streams[-1]) @ basis
            return (coordinates * (swaps.sources[batch.rows] @ basis - coordinates.detach())).sum(1)

        with hooked(swaps.model, {swaps.site: lambda value, layout: streams.append(value)}, reads=True):
            gradients = batch_gradients(swaps.model, batch, index.sites, progress_along_the_way)
        gains = {}
        for site, own in gradients.activations.items():
            moves = _with_source_values(swaps, batch, source_values, site, own) - own
            gains[site] = (moves.float() * gradients.slopes[site].float()).sum(0)
        ways = (swaps.sources[batch.rows] - _states(swaps, batch, streams[-1].detach())) @ basis
        return index.join(gains), float(ways.square().sum())

    return _share(*_total(swaps, attribute, "Finding the writers"))


def _patch(swaps: Swaps, basis: Tensor, units: list[Unit]) -> float:
    source_values = _read_sources(swaps, list(by_site(units)))

    def measure(batch: Batch) -> tuple[float, float]:
        def read_coordinates() -> Tensor:
            return _states(swaps, batch, read_sites(swaps.model, batch, [swaps.site])[swaps.site]) @ basis

        before = read_coordinates()
        with _setting(swaps.model, units, partial(_with_source_values, swaps, batch, source_values)):
            after = read_coordinates()
        ways = swaps.sources[batch.rows] @ basis - before
        return float(((after - before) * ways).sum()), float(ways.square().sum())

    return float(_share(*_total(swaps, measure, "Patching")))


def _setting(model: Model, units: list[Unit], wanted: Callable[[str, Tensor], Tensor]) -> AbstractContextManager[None]:
    """The units take their values from what `wanted` gives for their site and its [node, ...] activations."""

    def set_units(site: str, indexes: list[int], value: Tensor, layout: TokenLayout) -> Tensor:
        by_node = value.flatten(0, 1).clone()
        by_node[:, indexes] = wanted(site, by_node)[:, indexes]
        return by_node.view_as(value)

    return hooked(model, {site: partial(set_units, site, indexes) for site, indexes in by_site(units).items()})


# Reading


def _run_unswapped(swaps: Swaps, batch: Batch, sites: list[str]) -> tuple[np.ndarray, dict[str, Tensor]]:
    """The margins, and the [node, ...] activations at some sites."""
    values: dict[str, Tensor] = {}

    def keep(site: str, value: Tensor, layout: TokenLayout) -> None:
        values[site] = value.flatten(0, 1)

    with hooked(swaps.model, {site: partial(keep, site) for site in sites}, reads=True):
        return np.array(swaps.task.run(batch, swaps.resume(batch))), values


def _estimate_reading(swaps: Swaps, basis: Tensor, index: UnitIndex[Any]) -> Tensor:
    """[column]: the part of the swap's effect on the margin that passes through each unit."""

    def attribute(batch: Batch) -> tuple[Tensor, float]:
        before, unswapped = _run_unswapped(swaps, batch, index.sites)
        with swaps.swapping(batch, batch.rows, basis):
            gradients = batch_gradients(swaps.model, batch, index.sites, swaps.task.objective, unswapped)
        effects = {site: by_node.sum(0) for site, by_node in gradients.contributions().items()}
        return index.join(effects), float(gradients.values.sum()) - float(before.sum())

    return _share(*_total(swaps, attribute, "Finding the readers"))


def _freeze(swaps: Swaps, basis: Tensor, units: list[Unit]) -> float:
    def measure(batch: Batch) -> tuple[float, float]:
        before, unswapped = _run_unswapped(swaps, batch, list(by_site(units)))
        with swaps.swapping(batch, batch.rows, basis):
            swapped = np.array(swaps.task.run(batch, swaps.resume(batch)))
            with _setting(swaps.model, units, lambda site, by_node: unswapped[site]):
                frozen = np.array(swaps.task.run(batch, swaps.resume(batch)))
        return float((swapped - frozen).sum()), float((swapped - before).sum())

    return float(_share(*_total(swaps, measure, "Freezing")))
