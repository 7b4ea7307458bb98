"""Runs many sequences through a model, computing each shared token once.

    for batch in batches(model, sequences):
        hidden = forward(model, batch)        # [node, width]
        logits(model, hidden[batch.last])

`batches` packs where that is exact, and otherwise gives the plain padded rows that tests use as the reference.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import DynamicCache

from workbench.core.attention import tree_attention
from workbench.core.fastpath import fast_products
from workbench.core.hooks import hooks_in, layout_free
from workbench.core.model import Model, evaluating
from workbench.core.packing import Batch, Past, common_prefix, padded, tree_mask, trees
from workbench.core.positions import framed, shadowed
from workbench.core.progress import progress
from workbench.core.tokens import Tokens

# Attention over a tree costs the square of its size, so on a CPU trees stay small.
CPU_BUDGET, GPU_BUDGET = 384, 2048
MIN_CACHED = 8  # a shorter prefix is not worth a pass of its own

Sharing = Literal["all", "prefix", "none"]


@dataclass(frozen=True)
class Resume:
    """Start at `layer`, from the residual stream [batch, token, d_model] that entered it in an earlier pass."""

    layer: int
    stream: Tensor


def batches(
    model: Model,
    sequences: Sequence[Tokens],
    *,
    share: Sharing = "all",
    cache: int | None = None,
    label: str | None = None,
) -> Iterator[Batch]:
    """Forward passes that cover the sequences, each within a token budget.

    `share`: "all" merges every common prefix, so a node's gradient is the sum over its sequences; "prefix" shares only
    the cached tokens; "none" gives padded rows. `cache` limits how many leading tokens may be computed once, up front,
    under the hooks that are active now. Those tokens are not in any batch: pass 0 to read, edit or differentiate them.
    """
    with progress(label or "Running", len(sequences)) as bar:
        bar.disable |= label is None
        for batch in _plan(model, sequences, share, cache):
            yield batch
            bar.update(len(batch.rows))


def budget(model: Model) -> int:
    """The tokens of one pass."""
    return CPU_BUDGET if model.device.type == "cpu" else GPU_BUDGET


def _plan(model: Model, sequences: Sequence[Tokens], share: Sharing, cache: int | None) -> Iterator[Batch]:
    size, limit = budget(model), model.anatomy.rope_limit
    if limit is not None and any(len(sequence.ids) >= limit for sequence in sequences):
        return padded(sequences, budget=0)
    takes_masks = model.hf.config._attn_implementation in ("sdpa", "eager")
    if share == "none" or len(sequences) == 1 or not (takes_masks and layout_free(model.hf)):
        return padded(sequences, size)
    cached = common_prefix(sequences)
    cached = cached if cache is None else min(cached, cache)
    if cached < MIN_CACHED:
        return trees(sequences, size, share=share == "all")
    return trees(sequences, size, share=share == "all", cached=cached, past=_prefix(model, sequences[0].ids[:cached]))


def _prefix(model: Model, ids: tuple[int, ...]) -> Past:
    cache = DynamicCache()  # built without the config: a sliding cache would drop keys that our mask indexes
    with torch.no_grad():
        _call(model, next(trees([Tokens(ids, len(ids))], len(ids))), cache)
    return [(layer.keys, layer.values) for layer in cache.layers]


def forward(
    model: Model, batch: Batch, *, grad: bool = False, train: bool = False, resume: Resume | None = None
) -> Tensor:
    """[node, width]: what the output head reads. `grad` lets activations be differentiated; `train`, weights too."""
    cache = DynamicCache() if batch.past else None  # a new one each time, as a pass appends to it
    for layer, (keys, values) in enumerate(batch.past):
        cache.update(keys, values, layer)  # type: ignore[union-attr]
    with torch.set_grad_enabled(grad or train), _resumed(model, resume):
        return _call(model, batch, cache, train).flatten(0, 1)


class _Stop(Exception):
    pass


def run_through(model: Model, batch: Batch, layer: int | None) -> None:
    """Run for the hooks' sake, and stop after `layer` (None is the end) unless a later block has a hook too."""

    def stop(module: nn.Module, args: Any) -> None:
        raise _Stop

    later = [] if layer is None else model.anatomy.blocks[layer + 1 :]
    with ExitStack() as stack, suppress(_Stop):
        if later and not any(hooks_in(block) for block in later):
            stack.enter_context(later[0].register_forward_pre_hook(stop))
        forward(model, batch)


def _call(model: Model, batch: Batch, cache: Any, train: bool = False) -> Tensor:
    anatomy, frame, device = model.anatomy, batch.frame, model.device
    mask: Tensor | dict[str, Tensor]
    if batch.sees is None:
        mask = (frame.positions >= 0).long().to(device)
    elif isinstance(windows := anatomy.windows, dict):
        mask = {kind: tree_mask(batch, window, model.hf.dtype).to(device) for kind, window in windows.items()}
    else:
        mask = tree_mask(batch, windows, model.hf.dtype).to(device)
    anatomy.reset_rope(device)
    with evaluating(model), framed(frame), fast_products(device, train), tree_attention(mask):
        output = anatomy.base(
            input_ids=frame.ids.to(device),
            attention_mask=mask,
            position_ids=frame.positions.clamp(min=0).to(device),
            past_key_values=cache,
            use_cache=cache is not None,
        )
    hidden: Tensor = output[0]
    return hidden


@contextmanager
def keeping_streams(model: Model, layers: Iterable[int]) -> Iterator[dict[int, Resume]]:
    """Collects what a later pass needs in order to resume at each layer. It reads before any edit at that layer."""
    kept: dict[int, Resume] = {}
    with ExitStack() as stack:
        for layer in set(layers):

            def keep(module: nn.Module, args: Any, layer: int = layer) -> None:
                kept[layer] = Resume(layer, args[0].detach().clone())

            stack.enter_context(model.anatomy.blocks[layer].register_forward_pre_hook(keep, prepend=True))
        yield kept


@contextmanager
def _resumed(model: Model, resume: Resume | None) -> Iterator[None]:
    """Earlier blocks become the identity. Slicing them off would shift the layer types of Qwen and Gemma."""
    with ExitStack() as stack:
        blocks = model.anatomy.blocks
        if resume is not None and all(map(layout_free, blocks[: resume.layer])):  # a recording there needs them run
            for block in blocks[: resume.layer]:
                stack.enter_context(shadowed(block, "forward", lambda stream, *args, **kwargs: stream))
            inject = blocks[resume.layer].register_forward_pre_hook(
                lambda module, args: (resume.stream, *args[1:]), prepend=True
            )
            stack.enter_context(inject)
        yield


def logits(model: Model, hidden: Tensor, tokens: Tensor | None = None, *, train: bool = False) -> Tensor:
    """Float32 logits for [n, width] states: [n, vocabulary], or only those of the [n, k] `tokens`."""
    head = model.anatomy.head
    with torch.set_grad_enabled(hidden.requires_grad):
        # Two rows are cheap, and in float32 they keep small margins that bfloat16 logits would round to a tie.
        if tokens is not None and type(head) is nn.Linear and head.bias is None and not hooks_in(head):
            with align_module_device(head):  # an offloaded weight is otherwise on the meta device
                rows = head.weight.detach()[tokens.to(head.weight.device)].float()
            return model.anatomy.cap(torch.einsum("nd,nkd->nk", hidden.to(rows), rows))
        with fast_products(hidden.device, train):
            full = model.anatomy.cap(head(hidden).float())
        return full if tokens is None else full.gather(1, tokens.to(full.device))
