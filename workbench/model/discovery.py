"""Finds a model's blocks, heads, MLPs and experts in a traced pass, by what they do and not by their names."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from workbench.hooks.hooks import Side, Site
from workbench.hooks.points import neurons_per_expert, run_experts
from workbench.model import trace as ops
from workbench.model.structure import HOOKS, Kind, Readers, Structure, Wiring
from workbench.model.trace import Call, Node, Trace, head_marks
from workbench.support.tensors import differ

# The parts that a user can name. Each but the first is a path from a block.
PARTS = {
    "blocks": HOOKS,
    "heads": Kind.HEADS,
    "attn_out": Kind.ATTN_OUT,
    "neurons": Kind.NEURONS,
    "mlp_out": Kind.MLP_OUT,
}
_ADD = ("add", "iadd", "radd")
# An MLP does nothing else between its projections. Whatever mixes tokens, as a recurrent layer does, is not here.
_POINTWISE = {*_ADD, ops.NORM} | set(
    "mul imul rmul sub rsub div truediv pow square sqrt neg exp expm1 erf tanh sigmoid softplus silu gelu relu "  # noqa: SIM905
    "leaky_relu prelu relu6 elu selu celu mish hardswish hardsigmoid hardtanh "
    "clamp clip min max where gt mean std chunk split getitem".split()
)


def discover(hf: Any, trace: Trace, parts: Mapping[str, str]) -> Structure:
    """The structure that a trace suggests. `parts` has the paths that the user named, which take precedence."""
    blocks = _find_blocks(hf, trace, parts.get("blocks"))
    calls = [call for call in map(trace.once, blocks) if call]
    if not calls:
        return Structure(off={HOOKS: "no list of blocks ran once each, in order"})
    structure = Structure(
        entry=_find_entry(trace, blocks[0]),
        blocks=blocks,
        d_model=hf.config.get_text_config().hidden_size,
        by_token=_find_linears_by_token(trace),
        norms=_find_norms(hf, trace),
    )

    stream_width = _stream_width(calls, trace.n_tokens)
    if stream_width is not None:
        structure.d_model = stream_width
        structure.readout = _find_readout(hf, trace, calls[-1])
        all_ran = len(calls) == len(blocks)
        structure.resumes = all_ran and all(_passes_only_the_stream(trace, call) for call in calls)

    for layer, path in enumerate(blocks):
        call = trace.once(path)
        if call is None:
            structure.sites.append({})
            structure.wiring.append(Wiring())
            continue
        search = _BlockSearch(trace, call, structure.d_model, parts)
        search.run(has_stream=stream_width is not None)
        structure.sites.append(search.sites)
        structure.wiring.append(search.wiring)
        for kind, reason in search.missing.items():
            structure.missing[layer, kind] = reason
    return structure


def _within(path: str, outer: str) -> bool:
    return not outer or path.startswith(outer + ".")


def _find_blocks(hf: nn.Module, trace: Trace, named_list: str | None) -> list[str]:
    """The members of the largest list of modules that ran, if none of them ran twice or out of turn."""
    lists = {}
    for path, module in hf.named_modules():
        is_candidate = path == named_list if named_list else isinstance(module, nn.ModuleList)
        members = [f"{path}.{name}" for name in module._modules]
        if is_candidate and any(member in trace.calls for member in members):
            lists[path] = members
    if not lists:
        return []

    def count_weights(path: str) -> int:
        return sum(weight.numel() for weight in hf.get_submodule(path).parameters())

    blocks = lists[max(lists, key=count_weights)]
    calls_by_block = [trace.calls[path] for path in blocks if path in trace.calls]
    if any(len(calls) != 1 for calls in calls_by_block):
        return []
    in_order = all(earlier.end <= later.start for (earlier,), (later,) in pairwise(calls_by_block))
    return blocks if in_order else []


def _find_entry(trace: Trace, first_block: str) -> str:
    """The innermost module around the blocks that takes token ids."""
    entry = ""
    for path, (call, *_) in trace.calls.items():
        ids = call.kwargs.get("input_ids", call.args[0] if call.args else None)
        if isinstance(ids, Tensor) and not ids.is_floating_point() and _within(first_block, path):
            entry = path
    return entry


def _find_linears_by_token(trace: Trace) -> set[str]:
    """The linear maps that take each token once."""
    paths = set()
    for node in trace.nodes:
        has_a_row_for_each = node.shape[:-1] in ((1, trace.n_tokens), (trace.n_tokens,))
        if node.op == ops.LINEAR and has_a_row_for_each and trace.once(node.path):
            paths.add(node.path)
    return paths


def _find_norms(hf: nn.Module, trace: Trace) -> set[str]:
    """The norm layers that ran. A module with others inside it is only named like one."""
    paths = {node.path for node in trace.nodes if node.op == ops.NORM}
    return {path for path in paths if not list(hf.get_submodule(path).children())}


def _stream_width(calls: list[Call], n_tokens: int) -> int | None:
    """None unless each block takes and gives [batch, token, width], and takes what the block before it gave."""
    width = None
    stream: Node | None = None
    for call in calls:
        if not (call.input and call.output):
            return None
        if any(port.value.shape[:-1] != (1, n_tokens) for port in (call.input, call.output)):
            return None
        if stream is None:
            width = call.input.value.shape[-1]
        elif call.input.node.source is not stream:
            return None
        stream = call.output.node.source
    return width


def _passes_only_the_stream(trace: Trace, call: Call) -> bool:
    """Whether a block's output is the only thing that it made which is used after it."""
    if not (call.args and isinstance(call.result, Tensor) and call.output):
        return False
    leaving = [node for node in trace.nodes if call.holds(node) and not all(map(call.holds, node.users))]
    return leaving == [call.output.node]


def _find_readout(hf: Any, trace: Trace, last_block: Call) -> list[str] | None:
    """The norms and linear maps from the last block to the output head, if nothing else lies between them."""
    head = hf.get_output_embeddings()
    head_call = next((call for call, *_ in trace.calls.values() if call.module is head), None)
    if not (head_call and head_call.input and last_block.output):
        return None
    chain: list[str] = []
    node = head_call.input.node.source
    while node.op in (ops.NORM, ops.LINEAR) and node.time >= last_block.end:
        chain.insert(0, node.path)
        node = node.inputs[0].source
    return chain if node is last_block.output.node.source else None


class _BlockSearch:
    """The search in one block. A part that the block lacks is not `missing`; one that cannot be hooked is."""

    def __init__(self, trace: Trace, block: Call, d_model: int, parts: Mapping[str, str]) -> None:
        self.trace = trace
        self.block = block
        self.stream_shape = (d_model,)
        self.nodes = [node for node in trace.nodes if block.holds(node)]
        self.named: dict[str, str] = {}  # by kind of site, the user's modules that ran in this block
        for part, path in parts.items():
            if part != "blocks" and f"{block.path}.{path}" in trace.calls:
                self.named[PARTS[part]] = f"{block.path}.{path}"
        self.sites: dict[str, Site] = {}
        self.missing: dict[str, str] = {}
        self.wiring = Wiring()

    def run(self, has_stream: bool) -> None:
        """Fills `sites`, `missing` and `wiring`."""
        attention_end = self._find_heads()
        mlp_end = self._find_neurons()
        kernels = self._nodes_of(ops.ATTENTION)
        has_pattern = len(kernels) == 1 and Kind.HEADS in self.sites
        self.wiring = Wiring(
            pattern=kernels[0].path if has_pattern else None,
            attention=self._find_readers(attention_end),
            mlp=self._find_readers(mlp_end),
        )
        if not has_stream:
            for kind in (Kind.RESID_PRE, Kind.RESID_POST):
                self.missing[kind] = "its blocks do not pass on a single residual stream"
            return

        self._add_site(Kind.RESID_PRE, self.block.path, "input", self.stream_shape)
        self._add_site(Kind.RESID_POST, self.block.path, "output", self.stream_shape)
        attention_sum = self._find_output(Kind.ATTN_OUT, attention_end)
        mlp_sum = self._find_output(Kind.MLP_OUT, mlp_end)
        if attention_sum:
            self._find_middle(attention_sum.source)
        elif mlp_sum:
            for term in mlp_sum.inputs:
                self._find_middle(term.source)

    def _nodes_of(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]

    def _behind(self, node: Node) -> set[Node]:
        """A node and what it was made from, back to linear maps or to the block's inputs."""
        return node.ancestors(self.block.start)

    def _input_width(self, path: str) -> int:
        module = self.trace.calls[path][0].module
        return int(getattr(module, "in_features", None) or getattr(module, "nx", 0))  # nx is GPT-2's name for it

    def _add_site(self, kind: str, path: str, side: Side, shape: tuple[int, ...], scale: float = 1.0) -> None:
        """Or notes why the module cannot hold that site."""
        call = self.trace.once(path)
        port = None
        if call:
            port = call.output if side == "output" else call.input
        if not port:
            self.missing[kind] = "its module does not run exactly once on the tokens"
            return
        width = torch.Size(shape).numel()
        if side.endswith(("input", "output")) and port.value.numel() != self.trace.n_tokens * width:
            self.missing[kind] = f"its module does not have width {width} for each token"
            return
        overwritten = port.overwritten and side in ("input", "output")
        self.sites[kind] = Site(path, side, shape, scale=scale, overwritten=overwritten)

    def _find_heads(self) -> str | None:
        """Attention's output projection is the first linear map to read it. Returns its path."""
        attentions = set(self._nodes_of(ops.ATTENTION))
        path = self.named.get(Kind.HEADS)
        if path is None and len(attentions) == 1:
            readers = [node for node in self._nodes_of(ops.LINEAR) if self._behind(node.inputs[0]) & attentions]
            path = readers[0].path if readers else None
        if path is None:
            if attentions:
                self.missing[Kind.HEADS] = "it has no single attention with an output projection"
            return None

        port = self.trace.calls[path][0].input
        attentions_read = self._behind(port.node) & attentions if port else set()
        if not port or len(attentions_read) != 1:
            self.missing[Kind.HEADS] = "its module does not read the output of attention"
            return None
        n_heads = torch.Size(attentions_read.pop().shape[:-2]).numel()
        self._add_site(Kind.HEADS, path, "input", (n_heads, self._input_width(path) // n_heads))
        if Kind.HEADS in self.sites and self._mixes_heads(port.value, n_heads):
            del self.sites[Kind.HEADS]
            self.missing[Kind.HEADS] = "its heads are mixed before the output projection"
        return path

    def _mixes_heads(self, projection_input: Tensor, n_heads: int) -> bool:
        """The trace zeroed each head at one token. That head's slice of the projection's input must be zero there."""
        by_head = projection_input.reshape(self.trace.n_tokens, n_heads, -1).cpu()
        marked = by_head[head_marks(n_heads, self.trace.n_tokens).T]
        return bool((marked.abs() > 0).any())

    def _find_neurons(self) -> str | None:
        """Returns the path of the module that gives the MLP's output: a down-projection, or a layer of experts."""
        if Kind.NEURONS in self.named:
            downs = [self.named[Kind.NEURONS]]
            experts = None
        else:
            writers = self._behind(self.block.output.node) if self.block.output else set()
            downs = [node.path for node in self.nodes if node in writers and self._is_down_projection(node)]
            experts = self._find_experts()

        kind = Kind.SHARED if experts else Kind.NEURONS
        if len(downs) == 1:
            self._add_site(kind, downs[0], "input", (self._input_width(downs[0]),))
        elif downs:
            self.missing[kind] = "it has several MLPs; name one with parts="
        if experts:
            around_experts = experts.rpartition(".")[0]
            return None if around_experts == self.block.path else around_experts
        return downs[0] if len(downs) == 1 else None

    def _is_down_projection(self, node: Node) -> bool:
        """A down-projection writes to the stream, and reads a pointwise function of other linear maps."""
        if node.op != ops.LINEAR or node.shape[-1:] != self.stream_shape:
            return False
        behind = self._behind(node.inputs[0])
        steps = {earlier.op for earlier in behind if earlier.factor is None} - {ops.LINEAR}
        return bool(steps) and steps <= _POINTWISE and all(map(self.block.holds, behind))

    def _find_experts(self) -> str | None:
        """Returns the path of the module that holds the block's experts, even if they cannot be hooked."""
        expert_layers = self._nodes_of(ops.EXPERTS)
        if expert_layers:
            path = expert_layers[-1].path
            call = self.trace.once(path)
            if call and _are_standard_experts(call):
                self._add_expert_sites(call)
                return path
        else:
            named_like_experts = [
                call.path
                for call, *_ in self.trace.calls.values()
                if _within(call.path, self.block.path) and type(call.module).__name__.endswith("Experts")
            ]
            if not named_like_experts:
                return None
            path = named_like_experts[-1]
        for kind in (Kind.ROUTER, Kind.EXPERTS, Kind.NEURONS):
            self.missing[kind] = "its experts are not of the standard kind"
        return path

    def _add_expert_sites(self, call: Call) -> None:
        n_experts = int(call.module.num_experts)  # type: ignore[arg-type]
        self._add_site(Kind.EXPERTS, call.path, "weights", (n_experts,))
        self._add_site(Kind.NEURONS, call.path, "neurons", (n_experts * neurons_per_expert(call.module),))

        _states, _chosen_experts, expert_weights = _arguments(call)
        weights_node = self.trace.node(expert_weights)
        behind = self._behind(weights_node) if weights_node else set()
        routers = [node for node in behind if "linear" in node.op]  # a module, or torch's function
        if len(routers) == 1 and routers[0].shape[-1] == n_experts:
            side: Side = "output" if routers[0].op == ops.LINEAR else "router"
            self._add_site(Kind.ROUTER, routers[0].path, side, (n_experts,))
        else:
            self.missing[Kind.ROUTER] = "its router does not give one score for each expert"

    def _find_readers(self, path: str | None) -> Readers:
        """The linear maps behind an output projection. A layer of experts is its own reader."""
        call = self.trace.once(path) if path else None
        if not (call and call.input and call.output):
            return Readers()
        linears = []
        if call.output.node.source.op == ops.LINEAR:
            behind = self._behind(call.input.node)
            linears = [node for node in self._nodes_of(ops.LINEAR) if node in behind]
        read = (linears[0].inputs[0] if linears else call.input.node).source
        has_own_norm = read.op == ops.NORM and self.block.holds(read) and not self._is_added_to(read)
        paths = tuple(node.path for node in linears) or (call.path,)
        return Readers(paths, norm=read.path if has_own_norm else None)

    def _is_added_to(self, node: Node) -> bool:
        """Whether one of the block's sums takes it. Then it is the stream itself, even if it is a norm's output."""
        sums = [candidate for candidate in self.nodes if candidate.op in _ADD]
        return any(term.source is node for addition in sums for term in addition.inputs)

    def _find_output(self, kind: str, path: str | None) -> Node | None:
        """Follows a module's output, through a norm if there is one, to the sum that takes it. Returns that sum."""
        path = self.named.get(kind, path)
        call = self.trace.once(path) if path else None
        if not (call and call.output):
            return None
        path = call.path
        user, scale = call.output.node.follow()
        if user and user.op == ops.NORM and kind not in self.named:
            path = user.path
            user, scale = user.follow()
        if not (user and user.op in _ADD):
            self.missing[kind] = "it is not simply added to the residual stream"
            return None
        self._add_site(kind, path, "output", self.stream_shape, scale)
        return user

    def _find_middle(self, node: Node) -> None:
        """The stream between attention and the MLP is a sum, or the norm of one, that a later module reads."""
        if node.op in _ADD:
            user, _ = node.follow()
            if user and user.op == ops.NORM:
                node = user
        if node.op not in (*_ADD, ops.NORM) or not self.block.holds(node):
            return
        for path, (call, *_) in self.trace.calls.items():
            reads_it = call.input and call.input.node.source is node
            computes_something = call.end > call.start
            if _within(path, self.block.path) and reads_it and computes_something:
                self._add_site(Kind.RESID_MID, path, "shared input", self.stream_shape)
                return


def _arguments(call: Call) -> list[Any]:
    return [*call.args, *call.kwargs.values()]


def _are_standard_experts(call: Call) -> bool:
    """Whether our own code for experts, which can be hooked, computes what the module did."""
    arguments = _arguments(call)
    try:
        return len(arguments) == 3 and not differ(run_experts(call.module, *arguments), call.result)
    except (AttributeError, RuntimeError, TypeError):  # quantised experts keep their weights in other forms
        return False
