"""A layer of experts, computed so that its routing weights and its neurons can be hooked.

transformers keeps the experts of a layer as 3-D weights and runs them in one kernel, with no module inside to hook.
This takes that kernel's place while a hook needs it. `wb.load` checks that the two agree.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from torch import Tensor

Point = Callable[[Tensor], Tensor]


def neurons_each(experts: Any) -> int:
    return int(experts.down_proj.shape[1 if experts.is_transposed else 2])


def run_experts(
    experts: Any, x: Tensor, chosen: Tensor, weights: Tensor, routing: Point | None = None, neurons: Point | None = None
) -> Tensor:
    """[token, width], from the tokens' states and the [token, k] experts that they chose, with their weights.

    `routing` sees the weights as [token, expert], and `neurons` sees [token, expert × neuron]. Both hold 0 for the
    experts that a token did not choose. If `routing` gives such an expert a weight, that expert runs too.
    """
    with align_module_device(experts):
        count, home, device = experts.num_experts, x.device, experts.down_proj.device
        x, chosen, weights = (each.to(device) for each in (x, chosen, weights))
        dense = weights.new_zeros(len(x), count).scatter_add(1, chosen, weights)
        dense = routing(dense) if routing else dense
        runs = (dense != 0).scatter(1, chosen, True)
        which, tokens = runs.T.nonzero(as_tuple=True)  # sorted by expert
        sizes = runs.sum(0).tolist()
        inner = project(experts, "gate_up_proj" if experts.has_gate else "up_proj", x.index_select(0, tokens), sizes)
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        if neurons:
            rows = tokens * count + which
            wide = inner.new_zeros(len(x) * count, inner.shape[1]).index_copy_(0, rows, inner)
            inner = neurons(wide.view(len(x), -1)).reshape_as(wide).index_select(0, rows)
        written = project(experts, "down_proj", inner, sizes)
        written = experts.post_expert_norm(written) if experts.has_post_expert_norm else written
        weighted = (written * dense[tokens, which, None]).float()
        return weighted.new_zeros(len(x), weighted.shape[1]).index_add_(0, tokens, weighted).to(home, x.dtype)


def project(experts: Any, name: str, rows: Tensor, sizes: list[int]) -> Tensor:
    """Each expert's own linear map, on its own run of the rows."""
    matrices = getattr(experts, name)
    matrices = (matrices.mT if experts.is_transposed else matrices).unbind()
    biases = getattr(experts, f"{name}_bias").unbind() if experts.has_bias else [None] * len(sizes)
    runs = zip(rows.split(sizes), matrices, biases, strict=True)
    return torch.cat([F.linear(own, matrix, bias) for own, matrix, bias in runs if len(own)])
