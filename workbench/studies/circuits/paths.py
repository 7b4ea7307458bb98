"""The model as a graph: heads and MLPs write to the residual stream, and later ones read the sum.

An edge joins a source (the embedding, a head or an MLP) to an input (a head's query, key or value, an MLP, or the
logits). Changing an edge changes the stream for that one input, and leaves it alone for all others. Circuits of edges
and path patching are both built on this.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import Tensor

from workbench import Head, Model, WorkbenchError
from workbench.toolkit import (
    Batch,
    Hook,
    Kind,
    TokenLayout,
    Tokens,
    differ,
    find_projections,
    hooked,
    layers_with,
    matrix,
    output_weights,
    read_sites,
    runner,
    site_name,
    without_hooks,
)

EMBEDDING, LOGITS = "embedding", "logits"
Part = Head | str  # a head, or the name of an MLP, the embedding or the logits


class Input(NamedTuple):
    """The end of an edge."""

    parts: tuple[Part, ...]  # several heads may share a key or a value
    via: str  # "q", "k" or "v" for heads, and otherwise empty


class Inlet(NamedTuple):
    """A place where the stream is read, by one input or by all those of a layer's attention."""

    layer: int
    stream: str  # the site that holds it
    reach: int  # how many sources come before it
    inputs: tuple[Input, ...]
    linears: tuple[str, ...] = ()  # the paths of the linear maps that read it; none for the logits
    norm: str | None = None  # the path of the norm before them


Shift = Callable[[Inlet], Tensor]  # gives [input, node, width] to add to the stream for each of the inlet's inputs


class Paths:
    """A model's sources and inlets, each in the order in which they run."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._projections = find_projections(model)  # by layer and via
        self.embedding_site = site_name(layers_with(model, Kind.RESID_PRE)[0], Kind.RESID_PRE)
        self.sources: list[Part] = [EMBEDDING]
        self.spans = {self.embedding_site: slice(0, 1)}  # the sources at each site
        self.layers: dict[Part, int] = {}  # of each head and MLP
        self.inlets: list[Inlet] = []
        self._head_sites: dict[str, int] = {}  # the layer of each site that holds heads

        for layer in range(model.n_layers):
            self._add_layer(layer)
        last = model.n_layers - 1
        logits = Input((LOGITS,), via="")
        self.inlets.append(Inlet(last, site_name(last, Kind.RESID_POST), len(self.sources), (logits,)))
        self._check()

    def _add_layer(self, layer: int) -> None:
        kinds = self.model.structure.sites[layer]
        wiring = self.model.structure.wiring[layer]
        stream = site_name(layer, Kind.RESID_PRE)
        reach = len(self.sources)
        if Kind.HEADS in kinds and Kind.ATTN_OUT in kinds:
            heads = [Head(layer, index) for index in range(self.model.layers[layer].heads)]
            inputs = self._attention_inputs(layer, heads)
            self.inlets.append(Inlet(layer, stream, reach, inputs, wiring.attention.paths, wiring.attention.norm))
            self._add_sources(layer, Kind.HEADS, heads)
            self._head_sites[site_name(layer, Kind.HEADS)] = layer
        if Kind.RESID_MID in kinds:  # otherwise the MLP runs beside the attention, and reads the same stream
            stream = site_name(layer, Kind.RESID_MID)
            reach = len(self.sources)
        if Kind.MLP_OUT in kinds:
            mlp = f"L{layer}.MLP"
            self.inlets.append(Inlet(layer, stream, reach, (Input((mlp,), via=""),), wiring.mlp.paths, wiring.mlp.norm))
            self._add_sources(layer, Kind.MLP_OUT, [mlp])

    def _attention_inputs(self, layer: int, heads: list[Head]) -> tuple[Input, ...]:
        """The queries, then the keys, then the values."""
        inputs = []
        for via, projection in self._projections[layer].items():
            n_sharing = len(heads) // len(projection.columns)
            for start in range(0, len(heads), n_sharing):
                inputs.append(Input(tuple(heads[start : start + n_sharing]), via))
        return tuple(inputs)

    def _add_sources(self, layer: int, kind: str, sources: Sequence[Part]) -> None:
        start = len(self.sources)
        self.spans[site_name(layer, kind)] = slice(start, start + len(sources))
        for source in sources:
            self.sources.append(source)
            self.layers[source] = layer

    def sites_before(self, inlet: Inlet) -> list[str]:
        """The sites of the sources that an inlet reads."""
        return [site for site, span in self.spans.items() if span.stop <= inlet.reach]

    def read(self, batch: Batch) -> dict[str, Tensor]:
        """The [node, ...] activations at the sources' sites."""
        return {site: value.flatten(0, 1) for site, value in read_sites(self.model, batch, self.spans).items()}

    def changes(self, before: dict[str, Tensor], after: dict[str, Tensor]) -> Tensor:
        """[source, node, width]: how what each source writes to the stream changes between two runs."""
        embedding = before[self.embedding_site]
        changes = embedding.new_empty(len(self.sources), *embedding.shape)
        for site, span in self.spans.items():
            changes[span] = self.change(site, before[site], after[site])
        return changes

    def change(self, site: str, before: Tensor, after: Tensor) -> Tensor:
        """The same for the sources of one site, from its [node, ...] activations."""
        if site not in self._head_sites:
            return (after - before)[None]
        if self._has_output_norm(site):  # which is not linear
            return self._head_outputs(site, after) - self._head_outputs(site, before)
        return self._head_outputs(site, after - before)

    def _has_output_norm(self, site: str) -> bool:
        """Whether the sum of a site's heads passes through a norm on its way to the stream, as in Gemma."""
        sites = self.model.structure.sites[self._head_sites[site]]
        return not sites[Kind.HEADS].path.startswith(sites[Kind.ATTN_OUT].path)

    def _head_outputs(self, site: str, value: Tensor) -> Tensor:
        """[head, node, width]: what heads add to the stream, from their [node, head, d_head] activation."""
        output = self.model.structure.sites[self._head_sites[site]][Kind.ATTN_OUT]
        weight = output_weights(self.model, site)
        written = value.transpose(0, 1).to(weight.device) @ weight
        if self._has_output_norm(site):  # each head is given the length of the sum, so that it gets the sum's divisor
            ratio = written.sum(0).norm(dim=-1, keepdim=True) / written.norm(dim=-1, keepdim=True).clamp(min=1e-6)
            norm = self.model.hf.get_submodule(output.path)
            written = norm.forward(written * ratio) / ratio.clamp(min=1e-6)
        return written if output.scale == 1 else written * output.scale

    def shifted(self, inlets: Iterable[Inlet], shift: Shift) -> AbstractContextManager[None]:
        """For a block, each input of these inlets reads a stream of its own: the real one plus its shift."""
        streams: dict[str, Tensor] = {}
        prepared: dict[Inlet, Tensor] = {}  # as several linear maps read one inlet

        def keep_stream(site: str, value: Tensor, layout: TokenLayout) -> None:
            streams[site] = value.flatten(0, 1)
            prepared.clear()

        def inputs_of(inlet: Inlet, device: torch.device) -> Tensor:
            """[input, node, width], after the norm."""
            if inlet not in prepared:
                stream = streams[inlet.stream].to(device)  # a block's input may be on the device before
                inputs = stream + shift(inlet).to(stream)
                if inlet.norm:
                    inputs = self.model.hf.get_submodule(inlet.norm).forward(inputs)
                prepared[inlet] = inputs
            return prepared[inlet]

        def shift_stream(inlet: Inlet, value: Tensor, layout: TokenLayout) -> Tensor:
            return value + shift(inlet).to(value).view_as(value)

        def replace_projection(inlet: Inlet, path: str, value: Tensor, layout: TokenLayout) -> Tensor:
            return self._project(inlet.layer, path, inputs_of(inlet, value.device), value)

        def replace_input(inlet: Inlet, value: Tensor, layout: TokenLayout) -> Tensor:
            return inputs_of(inlet, value.device).reshape_as(value)

        hooks: dict[str, Hook] = {}
        for inlet in inlets:
            if not inlet.linears:  # nothing else reads the stream after the last layer
                hooks[inlet.stream] = partial(shift_stream, inlet)
                continue
            hooks[inlet.stream] = partial(keep_stream, inlet.stream)
            is_attention = bool(inlet.inputs[0].via)
            for path in inlet.linears:
                if is_attention:
                    hooks[path] = partial(replace_projection, inlet, path)
                else:
                    hooks[Kind.INPUT_OF + path] = partial(replace_input, inlet)
        return hooked(self.model, hooks, reads=True)

    def _project(self, layer: int, path: str, inputs: Tensor, real_output: Tensor) -> Tensor:
        """The output of one of attention's linear maps, where each head's columns come from that head's own input."""
        linear: Any = self.model.hf.get_submodule(path)
        projections = list(self._projections[layer].values())
        inputs_by_via = inputs.split([len(projection.columns) for projection in projections])
        outputs, columns = [], []
        with align_module_device(linear):
            for projection, head_inputs in zip(projections, inputs_by_via, strict=True):
                if projection.path != path:
                    continue
                weight = _select(matrix(linear), projection.columns)  # [head, column, width]
                output = head_inputs.to(weight.device) @ weight.mT  # [head, node, column]
                if linear.bias is not None:
                    output = output + _select(linear.bias.detach(), projection.columns)[:, None]
                outputs.append(output.transpose(0, 1).flatten(1).to(real_output.device))
                columns.append(projection.columns.flatten())
        if not outputs:  # a gate, say. It reads the real stream, which `_check` then notices.
            return real_output
        by_node = real_output.detach().reshape(-1, real_output.shape[-1])
        return by_node.index_copy(1, torch.cat(columns).to(by_node.device), torch.cat(outputs, 1)).view_as(real_output)

    def _check(self) -> None:
        """Fails unless the edges are all that there is."""
        message = (
            f"In {self.model.name}, the stream is not a plain sum of what heads and MLPs write, so it has no edges to "
            "change one at a time. Circuits of neurons and heads, and wb.patch, still work."
        )
        try:
            with torch.no_grad(), without_hooks(self.model.hf):
                is_exact = self._edges_rebuild_another_run()
        except (RuntimeError, KeyError, TypeError, WorkbenchError) as error:
            raise WorkbenchError(message) from error
        if not is_exact:
            raise WorkbenchError(message)

    def _edges_rebuild_another_run(self) -> bool:
        """Whether, with every edge taken from a second sequence, the model computes what it does on that one."""
        first, second = self._arbitrary_batch(11), self._arbitrary_batch(12)
        expected = runner.forward(self.model, second)
        reference = self.read(second)
        changes: dict[str, Tensor] = {}

        def keep_change(site: str, value: Tensor, layout: TokenLayout) -> None:
            changes[site] = self.change(site, value.flatten(0, 1), reference[site]).sum(0).cpu()

        def shift(inlet: Inlet) -> Tensor:
            earlier = torch.stack([changes[site] for site in self.sites_before(inlet)])
            return earlier.sum(0).expand(len(inlet.inputs), -1, -1)

        hooks = {site: partial(keep_change, site) for site in self.spans}
        with hooked(self.model, hooks, reads=True), self.shifted(self.inlets, shift):
            rebuilt = runner.forward(self.model, first)
        return not differ(rebuilt, expected, self.model.hf.dtype)

    def _arbitrary_batch(self, first_token: int) -> Batch:
        n_tokens = min(len(self.model.tokenizer), self.model.encoder.vocabulary)
        ids = tuple((first_token + 37 * position) % n_tokens for position in range(4))
        return next(runner.plan(self.model, [Tokens(ids, len(ids))]))


def _select(values: Tensor, columns: Tensor) -> Tensor:
    """values[columns], without a copy where they are consecutive."""
    flat = columns.flatten()
    if bool((flat.diff() == 1).all()):
        return values[int(flat[0]) : int(flat[-1]) + 1].unflatten(0, tuple(columns.shape))
    return values[columns.to(values.device)]
