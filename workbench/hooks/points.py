"""Tensors that exist only inside a module's forward pass: attention's pattern, and the parts of a layer of experts.

A point is an identity module that such a tensor is sent through, so that it can be hooked like any module's output. It
stays in the model for as long as a block uses it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from torch import Tensor, nn

from workbench.support.tensors import Intercept, replaced

Change = Callable[[Tensor], Tensor]
Install = Callable[[Any], AbstractContextManager[Any]]  # sends the tensors through a holder's points, for a block


class _Holder(nn.Module):
    """Some points, and how many open blocks use them."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__()
        self.users = 0
        self.undo = ExitStack()
        for name in names:
            self.add_module(name, nn.Identity())


@contextmanager
def points(owner: nn.Module, names: tuple[str, ...], install: Install) -> Iterator[Any]:
    """A module that holds a point for each name. Nested blocks share it, so `install` runs once."""
    attribute = "hook_" + "_".join(names)
    holder: Any = getattr(owner, attribute, None)
    if holder is None:
        holder = _Holder(names)
        holder.undo.enter_context(install(holder))
        setattr(owner, attribute, holder)
    holder.users += 1
    try:
        yield holder
    finally:
        holder.users -= 1
        if not holder.users:
            holder.undo.close()
            delattr(owner, attribute)


@contextmanager
def inner_point(module: nn.Module, side: str, count: int) -> Iterator[nn.Module]:
    """The point of a "pattern" of `count` heads, a "router" of `count` experts, or experts' "weights" or "neurons"."""

    def install(holder: Any) -> AbstractContextManager[Any]:
        if side == "pattern":
            return _intercepting(module, _attention_through(holder.pattern, count))
        if side == "router":
            return _intercepting(module, {F.linear: partial(_scores_through, holder.router, count)})
        return replaced(module, "forward", partial(_experts_through, holder, module))

    names = (side,) if side in ("pattern", "router") else ("weights", "neurons")
    with points(module, names, install) as holder:
        yield getattr(holder, side)


def _intercepting(module: nn.Module, replacements: dict[Any, Any]) -> AbstractContextManager[Any]:
    stock_forward = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with Intercept(replacements):
            return stock_forward(*args, **kwargs)

    return replaced(module, "forward", forward)


def _attention_through(point: nn.Module, n_heads: int) -> dict[Any, Any]:
    """Eager attention calls softmax. The fused kernel never forms the probabilities, so they are computed here."""

    def softmax(function: Any, *args: Any, **kwargs: Any) -> Any:
        pattern = function(*args, **kwargs)
        # Some families merge the axes of batch and head. For one token, grouped heads may lie on the axis of queries.
        n_rows = len(pattern) // n_heads if pattern.ndim == 3 else len(pattern)
        by_query = pattern.reshape(n_rows, n_heads, -1, pattern.shape[-1]).transpose(1, 2)
        return point(by_query).transpose(1, 2).reshape_as(pattern)

    def attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        group = query.shape[1] // key.shape[1]  # the query heads that share a key and a value
        key = key.repeat_interleave(group, dim=1)
        value = value.repeat_interleave(group, dim=1)
        scores = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5)
        mask = options.get("attn_mask")
        if options.get("is_causal"):
            mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
        if mask is not None and mask.dtype == torch.bool:
            scores = scores.where(mask, torch.finfo(scores.dtype).min)
        elif mask is not None:
            scores = scores + mask
        return softmax(F.softmax, scores, -1, dtype=torch.float32).to(value.dtype) @ value

    softmaxes = {function: partial(softmax, function) for function in (F.softmax, torch.softmax, Tensor.softmax)}
    return softmaxes | {F.scaled_dot_product_attention: attend}


def _scores_through(point: nn.Module, n_experts: int, *args: Any, **kwargs: Any) -> Any:
    product = F.linear(*args, **kwargs)
    return point(product) if product.shape[-1] == n_experts else product


def _experts_through(holder: Any, experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    states, chosen, weights = *args, *kwargs.values()
    neurons = holder.neurons if holder.neurons._forward_hooks else None  # laying all of them out is costly
    return run_experts(experts, states, chosen, weights, holder.weights, neurons)


def neurons_per_expert(experts: Any) -> int:
    return int(experts.down_proj.shape[1 if experts.is_transposed else 2])


def run_experts(
    experts: Any,
    states: Tensor,
    chosen: Tensor,
    weights: Tensor,
    change_routing: Change | None = None,
    change_neurons: Change | None = None,
) -> Tensor:
    """[token, width], from the tokens' states and the [token, k] experts that they chose, with their weights.

    transformers runs a layer's experts in one kernel, with no module inside to hook. This takes the kernel's place, and
    `wb.load` checks that the two agree. `change_routing` sees the weights as [token, expert], and `change_neurons` sees
    [token, expert × neuron]. Both hold 0 for the experts that a token did not choose. If the first gives such an expert
    a weight, that expert runs too.
    """
    with align_module_device(experts):
        n_tokens, n_experts, home = len(states), experts.num_experts, states.device
        states, chosen, weights = (tensor.to(experts.down_proj.device) for tensor in (states, chosen, weights))
        routing = weights.new_zeros(n_tokens, n_experts).scatter_add(1, chosen, weights)
        if change_routing:
            routing = change_routing(routing)
        runs = (routing != 0).scatter(1, chosen, True)
        expert_of, token_of = runs.T.nonzero(as_tuple=True)  # a row for each pair, sorted by expert
        sizes = runs.sum(0).tolist()

        inputs = states.index_select(0, token_of)
        if experts.has_gate:
            neurons = experts._apply_gate(project_by_expert(experts, "gate_up_proj", inputs, sizes))
        else:
            neurons = experts.act_fn(project_by_expert(experts, "up_proj", inputs, sizes))
        if change_neurons:
            places = token_of * n_experts + expert_of
            dense = neurons.new_zeros(n_tokens * n_experts, neurons.shape[1]).index_copy_(0, places, neurons)
            neurons = change_neurons(dense.view(n_tokens, -1)).reshape_as(dense).index_select(0, places)

        written = project_by_expert(experts, "down_proj", neurons, sizes)
        if experts.has_post_expert_norm:
            written = experts.post_expert_norm(written)
        weighted = (written * routing[token_of, expert_of, None]).float()
        output = weighted.new_zeros(n_tokens, weighted.shape[1]).index_add_(0, token_of, weighted)
        return output.to(home, states.dtype)


def project_by_expert(experts: Any, name: str, rows: Tensor, sizes: list[int]) -> Tensor:
    """Each expert's own linear map of this name, on its own run of the rows. `sizes` are the lengths of those runs."""
    matrices = getattr(experts, name)
    if experts.is_transposed:
        matrices = matrices.mT
    biases = getattr(experts, f"{name}_bias").unbind() if experts.has_bias else [None] * len(sizes)
    outputs = []
    for inputs, matrix, bias in zip(rows.split(sizes), matrices.unbind(), biases, strict=True):
        if len(inputs):
            outputs.append(F.linear(inputs, matrix, bias))
    return torch.cat(outputs)
