"""Finds a model's blocks, heads, MLPs and experts in a traced pass, by what they do and not by their names."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core import trace as ops
from workbench.core.experts import neurons_each, run_experts
from workbench.core.structure import (
    ATTN_OUT,
    EXPERTS,
    HEADS,
    HOOKS,
    MLP_OUT,
    NEURONS,
    RESID_MID,
    RESID_POST,
    RESID_PRE,
    ROUTER,
    SHARED,
    Place,
    Readers,
    Side,
    Structure,
    Wiring,
)
from workbench.core.tensors import differ
from workbench.core.trace import Call, Node, Trace, head_marks

# The parts that a user can name. Each but the first is a path from a block.
PARTS = {"blocks": HOOKS, "heads": HEADS, "attn_out": ATTN_OUT, "neurons": NEURONS, "mlp_out": MLP_OUT}
_ADD = ("add", "iadd", "radd")
# An MLP does nothing else between its projections. Whatever mixes tokens, as a recurrent layer does, is not here.
_POINTWISE = {*_ADD, ops.NORM} | set(
    "mul imul rmul sub rsub div truediv pow square sqrt neg exp expm1 erf tanh sigmoid softplus silu gelu relu "  # noqa: SIM905
    "leaky_relu prelu relu6 elu selu celu mish hardswish hardsigmoid hardtanh "
    "clamp clip min max where gt mean std chunk split getitem".split()
)


def discover(hf: Any, trace: Trace, parts: Mapping[str, str]) -> Structure:
    blocks = _find_blocks(hf, trace, parts.get("blocks"))
    calls = [call for path in blocks if (call := trace.once(path))]
    if not calls:
        return Structure(off={HOOKS: "no list of blocks ran once each, in order"})
    takers = [path for path, (call, *_) in trace.calls.items() if _takes_ids(call) and _within(blocks[0], path)]
    found = Structure(takers[-1] if takers else "", blocks, d_model=hf.config.get_text_config().hidden_size)
    for node in trace.nodes:
        if node.op == ops.LINEAR and node.shape[:-1] in ((1, trace.n_tokens), (trace.n_tokens,)):
            found.by_token |= {node.path} if trace.once(node.path) else set()
    norms = {node.path for node in trace.nodes if node.op == ops.NORM}
    found.norms = {path for path in norms if not list(hf.get_submodule(path).children())}  # not only named like one
    streams = _one_stream(calls, trace.n_tokens)
    if streams:
        found.d_model = calls[0].input.value.shape[-1]  # type: ignore[union-attr]
        found.readout = _find_readout(hf, trace, calls[-1])
        found.resumes = len(calls) == len(blocks) and all(_passes_only_the_stream(trace, call) for call in calls)
    for layer, path in enumerate(blocks):
        block = _Block(trace, call, found.d_model, parts) if (call := trace.once(path)) else None
        found.places.append(block.find(streams) if block else {})
        found.wiring.append(block.wiring if block else Wiring())
        found.missing |= {(layer, kind): reason for kind, reason in block.missing.items()} if block else {}
    return found


def _within(path: str, outer: str) -> bool:
    return not outer or path.startswith(outer + ".")


def _takes_ids(call: Call) -> bool:
    given = call.kwargs.get("input_ids", call.args[0] if call.args else None)
    return isinstance(given, Tensor) and not given.is_floating_point()


def _find_blocks(hf: nn.Module, trace: Trace, given: str | None) -> list[str]:
    """The members of the largest list of modules that ran, if none of them ran twice or out of turn."""
    lists = {
        path: [f"{path}.{name}" for name in module._modules]
        for path, module in hf.named_modules()
        if (path == given if given else isinstance(module, nn.ModuleList))
    }
    ran = {path: members for path, members in lists.items() if any(member in trace.calls for member in members)}
    if not ran:
        return []
    members = ran[max(ran, key=lambda path: sum(weight.numel() for weight in hf.get_submodule(path).parameters()))]
    calls = [trace.calls[member] for member in members if member in trace.calls]
    in_order = all(len(own) == 1 for own in calls) and all(a[0].end <= b[0].start for a, b in pairwise(calls))
    return members if in_order else []


def _one_stream(calls: list[Call], tokens: int) -> bool:
    """Whether each block takes and gives [batch, token, width], and takes what the block before it gave."""
    ports = [port for call in calls for port in (call.input, call.output)]
    shapes = {port and tuple(port.value.shape[:-1]) for port in ports}
    return shapes == {(1, tokens)} and all(
        a and b and a.node.source is b.node.source for a, b in zip(ports[1::2], ports[2::2], strict=False)
    )


def _passes_only_the_stream(trace: Trace, call: Call) -> bool:
    leaving = [node for node in trace.nodes if call.holds(node) and not all(map(call.holds, node.users))]
    return bool(call.args and isinstance(call.result, Tensor) and call.output and leaving == [call.output.node])


def _find_readout(hf: Any, trace: Trace, last: Call) -> list[str] | None:
    head = next((own[0] for own in trace.calls.values() if own[0].module is hf.get_output_embeddings()), None)
    if not (head and head.input and last.output):
        return None
    chain, node = [], head.input.node.source
    while node.op in (ops.NORM, ops.LINEAR) and node.time >= last.end:
        chain.append(node.path)
        node = node.inputs[0].source
    return chain[::-1] if node is last.output.node.source else None


class _Block:
    """The search in one block. A part that the block lacks is not `missing`; one that cannot be hooked is."""

    def __init__(self, trace: Trace, call: Call, d_model: int, parts: Mapping[str, str]) -> None:
        self.trace, self.call, self.stream = trace, call, (d_model,)
        self.nodes = [node for node in trace.nodes if call.holds(node)]
        named = {PARTS[part]: f"{call.path}.{path}" for part, path in parts.items() if part != "blocks"}
        self.given = {kind: path for kind, path in named.items() if path in trace.calls}
        self.places: dict[str, Place] = {}
        self.missing: dict[str, str] = {}
        self.wiring = Wiring()

    def find(self, streams: bool) -> dict[str, Place]:
        attention, mlp = self._find_heads(), self._find_neurons()
        kernels = [node.path for node in self.nodes if node.op == ops.ATTENTION]
        pattern = kernels[0] if len(kernels) == 1 and HEADS in self.places else None
        self.wiring = Wiring(pattern, self._find_readers(attention), self._find_readers(mlp))
        if not streams:
            self.missing[RESID_PRE] = self.missing[RESID_POST] = "its blocks do not pass on a single residual stream"
            return self.places
        self._place(RESID_PRE, self.call.path, "input", self.stream)
        self._place(RESID_POST, self.call.path, "output", self.stream)
        first, second = self._find_output(ATTN_OUT, attention), self._find_output(MLP_OUT, mlp)
        for node in [first] if first else second.inputs if second else []:
            self._find_middle(node.source)
        return self.places

    def _place(self, kind: str, path: str, side: Side, shape: tuple[int, ...], scale: float = 1.0) -> None:
        call = self.trace.once(path)
        port = call and (call.output if side == "output" else call.input)
        if not port:
            self.missing[kind] = "its module does not run exactly once on the tokens"
        elif side.endswith("put") and port.value.numel() != self.trace.n_tokens * torch.Size(shape).numel():
            self.missing[kind] = f"its module does not have width {torch.Size(shape).numel()} for each token"
        else:
            self.places[kind] = Place(path, side, shape, scale, port.overwritten and side in ("input", "output"))

    def _reads(self, linear: Node) -> set[Node]:
        return linear.inputs[0].ancestors(self.call.start)

    def _find_readers(self, path: str | None) -> Readers:
        """The linear maps behind an output projection. A layer of experts is its own reader."""
        if not (path and (call := self.trace.once(path)) and call.input and call.output):
            return Readers()
        behind = call.input.node.ancestors(self.call.start) if call.output.node.source.op == ops.LINEAR else set()
        linears = [node for node in self.nodes if node in behind and node.op == ops.LINEAR]
        entry = (linears[0].inputs[0] if linears else call.input.node).source
        on_stream = any(node.op in _ADD and entry in [each.source for each in node.inputs] for node in self.nodes)
        norm = entry.path if entry.op == ops.NORM and self.call.holds(entry) and not on_stream else None
        return Readers(tuple(node.path for node in linears) or (path,), norm)

    def _input_width(self, path: str) -> int:
        module = self.trace.calls[path][0].module
        return int(getattr(module, "in_features", None) or getattr(module, "nx", 0))

    def _find_heads(self) -> str | None:
        """Attention's output projection is the first linear map to read it."""
        attentions = [node for node in self.nodes if node.op == ops.ATTENTION]
        readers = [node for node in self.nodes if node.op == ops.LINEAR and self._reads(node).intersection(attentions)]
        path = self.given.get(HEADS, readers[0].path if len(attentions) == 1 and readers else None)
        if path is None:
            self.missing |= {HEADS: "it has no single attention with an output projection"} if attentions else {}
            return None
        call = self.trace.calls[path][0]
        read = call.input.node.ancestors(self.call.start).intersection(attentions) if call.input else set()
        if len(read) != 1 or not call.input:
            self.missing[HEADS] = "its module does not read the output of attention"
            return None
        heads, tokens = torch.Size(read.pop().shape[:-2]).numel(), self.trace.n_tokens
        self._place(HEADS, path, "input", (heads, self._input_width(path) // heads))
        if HEADS in self.places:
            marked = call.input.value.reshape(tokens, heads, -1).cpu()[head_marks(heads, tokens).T]
            if (marked.abs() > 0).any():
                del self.places[HEADS]
                self.missing[HEADS] = "its heads are mixed before the output projection"
        return path

    def _find_neurons(self) -> str | None:
        """A down-projection writes to the stream, and reads a pointwise function of other linear maps."""
        ends = self.call.output.node.ancestors(self.call.start) if self.call.output else set()
        downs = [node.path for node in self.nodes if node in ends and self._is_down_projection(node)]
        downs = [self.given[NEURONS]] if NEURONS in self.given else downs
        inside = [own[0] for path, own in self.trace.calls.items() if _within(path, self.call.path)]
        experts = [node.path for node in self.nodes if node.op == ops.EXPERTS]
        odd = [call.path for call in inside if type(call.module).__name__.endswith("Experts")]
        routed = (experts or odd)[-1] if (experts or odd) and NEURONS not in self.given else None
        if routed:
            self._find_experts(routed if experts else None)
        kind = SHARED if routed else NEURONS
        if len(downs) == 1:
            self._place(kind, downs[0], "input", (self._input_width(downs[0]),))
        elif downs:
            self.missing[kind] = "it has several MLPs; name one with parts="
        if routed:
            return None if (outer := routed.rpartition(".")[0]) == self.call.path else outer
        return downs[0] if len(downs) == 1 else None

    def _is_down_projection(self, node: Node) -> bool:
        if node.op != ops.LINEAR or node.shape[-1:] != self.stream:
            return False
        reads = self._reads(node)
        steps = {each.op for each in reads if each.factor is None} - {ops.LINEAR}
        return bool(steps) and steps <= _POINTWISE and all(map(self.call.holds, reads))

    def _find_experts(self, path: str | None) -> None:
        call = self.trace.once(path) if path else None
        given = [*call.args, *call.kwargs.values()] if call else []
        try:
            same = call and len(given) == 3 and not differ(run_experts(call.module, *given), call.result)
        except (AttributeError, RuntimeError, TypeError):  # quantised experts keep their weights in other forms
            same = False
        if not (call and same):
            self.missing |= dict.fromkeys((ROUTER, EXPERTS, NEURONS), "its experts are not of the standard kind")
            return
        count = int(call.module.num_experts)  # type: ignore[arg-type]
        self._place(EXPERTS, call.path, "weights", (count,))
        self._place(NEURONS, call.path, "neurons", (count * neurons_each(call.module),))
        weights = self.trace.node(given[2])
        scores = [node for node in weights.ancestors(self.call.start) if "linear" in node.op] if weights else []
        if len(scores) == 1 and scores[0].shape[-1] == count:
            self._place(ROUTER, scores[0].path, "output" if scores[0].op == ops.LINEAR else "router", (count,))
        else:
            self.missing[ROUTER] = "its router does not give one score for each expert"

    def _find_output(self, kind: str, path: str | None) -> Node | None:
        """Follows a module's output, through a norm if there is one, to the sum that takes it. Returns that sum."""
        path = self.given.get(kind, path)
        if not (path and (call := self.trace.once(path)) and call.output):
            return None
        user, scale = call.output.node.follow()
        if user and user.op == ops.NORM and kind not in self.given:
            path, (user, scale) = user.path, user.follow()
        if not (user and user.op in _ADD):
            self.missing[kind] = "it is not simply added to the residual stream"
            return None
        self._place(kind, path, "output", self.stream, scale)
        return user

    def _find_middle(self, node: Node) -> None:
        """The stream between attention and the MLP is a sum, or the norm of one, that a later module reads."""
        if node.op in _ADD and (user := node.follow()[0]) and user.op == ops.NORM:
            node = user
        for path, (call, *_) in self.trace.calls.items() if node.op in (*_ADD, ops.NORM) else ():
            reads = _within(path, self.call.path) and call.input and call.input.node.source is node
            if reads and self.call.holds(node) and call.end > call.start:
                return self._place(RESID_MID, path, "shared input", self.stream)
        return None
