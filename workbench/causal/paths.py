"""The model as a graph: heads and MLPs write to the residual stream, and later ones read the sum.

An edge joins a source (the embedding, a head or an MLP) to an input (a head's query, key or value, an MLP, or the
logits). Changing an edge changes the stream for that one input, and leaves it alone for all others.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import Tensor

from workbench.causal.projections import Projection, find_projections
from workbench.causal.unit_weights import output_weights
from workbench.causal.units import Head
from workbench.core import runner
from workbench.core.anatomy import matrix
from workbench.core.hooks import Hook, hooked, without_hooks
from workbench.core.packing import Batch, padded
from workbench.core.positions import TokenLayout
from workbench.core.sites import INPUT_OF, layers_with, site_kind, site_layer, site_name
from workbench.core.structure import ATTN_OUT, HEADS, MLP_OUT, RESID_MID, RESID_POST, RESID_PRE, Readers
from workbench.core.tensors import differ
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.support.errors import WorkbenchError

EMBEDDING, LOGITS = "embedding", "logits"
Part = Head | str  # a head, or the name of an MLP, the embedding or the logits


def mlp_name(layer: int) -> str:
    return f"L{layer}.MLP"


class Input(NamedTuple):
    parts: tuple[Part, ...]  # several heads may share a key or a value
    via: str  # "q", "k" or "v" for heads, and otherwise empty


class Inlet(NamedTuple):
    """A place where the stream is read, by one input or by all those of a layer's attention."""

    layer: int
    stream: str  # the site that holds it
    reach: int  # how many sources come before it
    inputs: tuple[Input, ...]
    readers: Readers = Readers()  # none for the logits


Shift = Callable[[Inlet], Tensor]  # gives [input, node, width] to add to the stream for each of the inlet's inputs


class Paths:
    def __init__(self, model: Model) -> None:
        self.model, self._projections = model, find_projections(model)
        self.first = site_name(layers_with(model, RESID_PRE)[0], RESID_PRE)
        self.sources: list[Part] = [EMBEDDING]
        self.spans = {self.first: slice(0, 1)}  # the sources at each site
        self.layers: dict[Part, int] = {}  # of each head and MLP
        self.inlets: list[Inlet] = []
        for layer, (places, wiring) in enumerate(zip(model.structure.places, model.structure.wiring, strict=True)):
            stream, reach = site_name(layer, RESID_PRE), len(self.sources)
            if HEADS in places and ATTN_OUT in places:
                heads = [Head(layer, index) for index in range(model.layers[layer].heads)]
                inputs = [
                    Input(tuple(heads[at : at + len(heads) // len(own.columns)]), via)
                    for via, own in self._projections[layer].items()
                    for at in range(0, len(heads), len(heads) // len(own.columns))
                ]
                self._add(Inlet(layer, stream, reach, tuple(inputs), wiring.attention), HEADS, heads)
            if RESID_MID in places:
                stream, reach = site_name(layer, RESID_MID), len(self.sources)
            if MLP_OUT in places:
                inlet = Inlet(layer, stream, reach, (Input((mlp_name(layer),), ""),), wiring.mlp)
                self._add(inlet, MLP_OUT, [mlp_name(layer)])
        last = model.n_layers - 1
        self.inlets.append(Inlet(last, site_name(last, RESID_POST), len(self.sources), (Input((LOGITS,), ""),)))
        self._check()

    def _add(self, inlet: Inlet, kind: str, sources: Iterable[Part]) -> None:
        start = len(self.sources)
        self.inlets.append(inlet)
        self.sources += sources
        self.layers |= dict.fromkeys(self.sources[start:], inlet.layer)
        self.spans[site_name(inlet.layer, kind)] = slice(start, len(self.sources))

    def _written(self, site: str, value: Tensor) -> Tensor:
        """[source, node, width]: what the sources of a site add to the stream, from its [node, ...] activation."""
        if site_kind(site) != HEADS:
            return value[None]
        places = self.model.structure.places[site_layer(site) or 0]
        weight = output_weights(self.model, site)
        parts, out = value.transpose(0, 1).to(weight.device) @ weight, places[ATTN_OUT]
        if self._is_normed(site):  # Gemma norms the sum, so each head gets the sum's divisor
            ratio = parts.sum(0).norm(dim=-1, keepdim=True) / parts.norm(dim=-1, keepdim=True).clamp(min=1e-6)
            parts = self.model.hf.get_submodule(out.path).forward(parts * ratio) / ratio.clamp(min=1e-6)
        return parts if out.scale == 1 else parts * out.scale

    def change(self, site: str, own: Tensor, other: Tensor) -> Tensor:
        """[source, node, width]: what a site's sources write with the `other` activation, minus with their `own`."""
        return (
            self._written(site, other) - self._written(site, own)
            if self._is_normed(site)
            else self._written(site, other - own)
        )

    def _is_normed(self, site: str) -> bool:
        places = self.model.structure.places[site_layer(site) or 0]
        return site_kind(site) == HEADS and not places[HEADS].path.startswith(places[ATTN_OUT].path)

    def changes(self, own: dict[str, Tensor], other: dict[str, Tensor]) -> Tensor:
        """The same for all sources."""
        found = own[self.first].new_empty(len(self.sources), *own[self.first].shape)
        for site, span in self.spans.items():
            found[span] = self.change(site, own[site], other[site])
        return found

    def read(self, batch: Batch) -> dict[str, Tensor]:
        return {site: value.flatten(0, 1) for site, value in runner.read_sites(self.model, batch, self.spans).items()}

    def shifted(self, inlets: Iterable[Inlet], shift: Shift) -> AbstractContextManager[None]:
        """For a block, each input of these inlets reads a stream of its own."""
        streams: dict[str, Tensor] = {}
        normed: dict[Inlet, Tensor] = {}

        def keep(site: str, value: Tensor, layout: TokenLayout) -> None:
            streams[site] = value.flatten(0, 1)
            normed.clear()

        def inputs(inlet: Inlet, like: Tensor) -> Tensor:
            if inlet not in normed:
                own = streams[inlet.stream].to(like.device)  # a block's input may be on the device before
                own = own + shift(inlet).to(own)
                normed[inlet] = (
                    self.model.hf.get_submodule(inlet.readers.norm).forward(own) if inlet.readers.norm else own
                )
            return normed[inlet]

        hooks: dict[str, Hook] = {}
        for inlet in inlets:
            if not inlet.readers.paths:
                hooks[inlet.stream] = partial(lambda own, value, _: value + shift(own).to(value).view_as(value), inlet)
                continue
            hooks[inlet.stream] = partial(keep, inlet.stream)
            for path in inlet.readers.paths:
                if inlet.inputs[0].via:
                    hooks[path] = partial(
                        lambda own, at, value, _: self._project(own, at, inputs(own, value), value), inlet, path
                    )
                else:
                    hooks[INPUT_OF + path] = partial(lambda own, value, _: inputs(own, value).reshape_as(value), inlet)
        return hooked(self.model, hooks, reads=True)

    def _project(self, inlet: Inlet, path: str, inputs: Tensor, value: Tensor) -> Tensor:
        """A linear map's output, where each head's columns come from that head's own input."""
        linear: Any = self.model.hf.get_submodule(path)
        kinds: list[Projection] = list(self._projections[inlet.layer].values())
        parts, columns = [], []
        with align_module_device(linear):
            for own, rows in zip(kinds, inputs.split([len(own.columns) for own in kinds]), strict=True):
                if own.path == path:
                    weight = _select(matrix(linear), own.columns)
                    part = rows.to(weight.device) @ weight.mT
                    part = part if linear.bias is None else part + _select(linear.bias.detach(), own.columns)[:, None]
                    parts.append(part.transpose(0, 1).flatten(1).to(value.device))
                    columns.append(own.columns.flatten())
        if not parts:  # a gate, say. It reads the real stream, which `_check` then notices.
            return value
        flat = value.detach().reshape(-1, value.shape[-1])
        return flat.index_copy(1, torch.cat(columns).to(flat.device), torch.cat(parts, 1)).view_as(value)

    @torch.no_grad()
    def _check(self) -> None:
        """With every edge taken from a second sequence, the model must compute what it does on that one."""
        size = min(len(self.model.tokenizer), self.model.encoder.vocabulary)
        rows = [Tokens(tuple((start + 37 * at) % size for at in range(4)), 4) for start in (11, 12)]
        own, other = (next(padded([row], 4)) for row in rows)
        try:
            with without_hooks(self.model.hf):
                wanted, reference, changes = runner.forward(self.model, other), self.read(other), {}

                def keep(site: str, value: Tensor, layout: TokenLayout) -> None:
                    changes[site] = self.change(site, value.flatten(0, 1), reference[site]).sum(0).cpu()

                def shift(inlet: Inlet) -> Tensor:
                    before = [changes[site] for site, span in self.spans.items() if span.stop <= inlet.reach]
                    return torch.stack(before).sum(0).expand(len(inlet.inputs), -1, -1)

                sources = hooked(self.model, {site: partial(keep, site) for site in self.spans}, reads=True)
                with sources, self.shifted(self.inlets, shift):
                    if not differ(runner.forward(self.model, own), wanted, self.model.hf.dtype):
                        return
        except (RuntimeError, KeyError, TypeError, WorkbenchError) as error:
            cause: Exception | None = error
        else:
            cause = None
        raise WorkbenchError(
            f"In {self.model.name}, the stream is not a plain sum of what heads and MLPs write, so it has no edges to "
            "change one at a time. Circuits of neurons and heads, and wb.patch, still work."
        ) from cause


def _select(values: Tensor, columns: Tensor) -> Tensor:
    """values[columns], without a copy where they are consecutive."""
    flat = columns.flatten()
    if bool((flat.diff() == 1).all()):
        return values[int(flat[0]) : int(flat[-1]) + 1].unflatten(0, tuple(columns.shape))
    return values[columns.to(values.device)]
