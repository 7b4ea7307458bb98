"""Runs many sequences through a model, computing each shared token once.

    def top_tokens(batch):
        hidden = forward(model, batch)  # [node, width]
        return logits(model, hidden[batch.last]).argmax(1).tolist()

    collect(model, sequences, top_tokens)  # an entry for each sequence

`plan` cuts the sequences into batches, packed where that is exact and padded otherwise. `run` does some work on each
batch, and `collect` and `total` put its results together. `forward` and `logits` are the pass itself.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import DynamicCache

from workbench.hooks.layout import TokenLayout, hooks_in, takes_any_layout, using_layout
from workbench.running import packing, workers
from workbench.running.arithmetic import centred_keys, float32_head, onednn_matmuls, tree_attention, without_autocast
from workbench.running.packing import Batch, Past, Tokens, padded, trees
from workbench.running.streams import find_reuse
from workbench.support.errors import WorkbenchError, check_count
from workbench.support.progress import progress
from workbench.support.tensors import is_out_of_memory, replaced

if TYPE_CHECKING:
    from workbench.model.model import Model

# Attention over a tree costs the square of its size, so on a CPU trees stay small.
CPU_BUDGET, GPU_BUDGET = 384, 2048
# A tree's mask takes memory by the square too. Past these lengths, sequences run as padded rows, which need none.
MAX_OWN = 2048  # one sequence's tokens after those that all share
MAX_TRUNK = 4096  # shared tokens that are not cached
MIN_CACHED = 8  # a shorter prefix is not worth a pass of its own

Sharing = Literal["all", "prefix", "none"]
T = TypeVar("T")


def plan(
    model: Model, sequences: Sequence[Tokens], *, share: Sharing = "all", cache: int | None = None
) -> Iterator[Batch]:
    """Forward passes that cover the sequences, each within the model's budget of tokens.

    `share`: "all" merges every common prefix, so a node's gradient is the sum over its sequences; "prefix" shares only
    the cached tokens; "none" gives padded rows. `cache` limits how many leading tokens may be computed once, up front,
    under the hooks that are active now. Those tokens are not in any batch: pass 0 to read, edit or differentiate them.
    """
    structure = model.checked_for_scoring()
    size = budget(model)
    lengths = [len(path) for sequence in sequences for path in sequence.paths]
    rope_limit = packing.rope_limit(model.hf.config)
    if not structure.batches or (rope_limit is not None and max(lengths, default=0) >= rope_limit):
        return padded(sequences, budget=0)
    if share == "none" or len(lengths) <= 1 or not may_pack(model):
        return padded(sequences, size)

    common = packing.common_prefix(sequences)
    cached = common if cache is None else min(common, cache)
    most_nodes = max(len(sequence.ids) + sum(map(len, sequence.branches)) for sequence in sequences)
    if most_nodes - common > MAX_OWN or common - cached > MAX_TRUNK:
        return padded(sequences, size)
    if cached < MIN_CACHED:
        return trees(sequences, size, share=share == "all")
    past = run_prefix(model, sequences[0].ids[:cached])
    return trees(sequences, size, share=share == "all", cached=cached, past=past)


def plan_alone(model: Model, sequence: Tokens, cache: int) -> Batch:
    """One sequence that will run many times, with up to `cache` leading tokens computed now."""
    pair = next(plan(model, [sequence, sequence], cache=cache))  # two copies share everything, if the model can share
    if pair.sees is None:
        return next(padded([sequence], 0))
    return next(trees([sequence], 0, cached=pair.cached, past=pair.past))


def budget(model: Model) -> int:
    """The most tokens of one pass."""
    if model.pass_tokens is not None:
        return check_count("pass_tokens", model.pass_tokens)
    return CPU_BUDGET if model.device.type == "cpu" else GPU_BUDGET


def may_pack(model: Model) -> bool:
    """Whether the model's attention takes our masks, and its hooks any layout."""
    kernel = packing.text_config(model.hf.config)._attn_implementation
    return model.structure.packs and kernel in ("sdpa", "eager") and takes_any_layout(model.hf)


def run_prefix(model: Model, ids: tuple[int, ...]) -> Past:
    """The keys and values of some leading tokens."""
    lay_out = trees if len(ids) <= CPU_BUDGET else padded
    cache = DynamicCache()  # built without the config: a sliding cache would drop keys that our mask indexes
    forward(model, next(lay_out([Tokens(ids, len(ids))], len(ids))), into=cache)
    return [(layer.keys, layer.values) for layer in cache.layers]


def run(
    model: Model,
    sequences: Sequence[Tokens],
    work: Callable[[Batch], T],
    *,
    share: Sharing = "all",
    cache: int | None = None,
    label: str | None = None,
    rows: Iterable[int] | None = None,
) -> Iterator[tuple[Batch, T]]:
    """Each batch of the `plan`, with what `work` gives for it. If memory runs out, the rest run on half the budget.

    `label` names the progress bar, and `rows` chooses some of the sequences.
    """
    waiting = dict.fromkeys(range(len(sequences)) if rows is None else rows)
    with progress(label, len(waiting)) as bar:
        while waiting:
            planned_rows = list(waiting)
            batch = None
            try:
                for planned in plan(model, [sequences[row] for row in planned_rows], share=share, cache=cache):
                    batch = replace(planned, rows=[planned_rows[place] for place in planned.rows])
                    yield batch, work(batch)
                    for row in batch.rows:
                        del waiting[row]
                    bar.update(len(batch.rows))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if batch is None or len(batch.rows) == 1:  # no budget shortens one sequence, or the prefix of all
                    raise _too_long(error) from None
                back_off(model, batch.layout.ids.numel(), error)


def collect(
    model: Model,
    sequences: Sequence[Tokens],
    work: Callable[[Batch], Iterable[T]],
    *,
    share: Sharing = "all",
    cache: int | None = None,
    label: str | None = None,
) -> list[T]:
    """An entry for each sequence, in their order. `work` gives one for each of a batch's rows."""

    def collect_part(part: Sequence[tuple[int, Tokens]]) -> dict[int, T]:
        entries: dict[int, T] = {}
        rows = [row for row, _ in part]
        for batch, results in run(model, sequences, work, share=share, cache=cache, label=label, rows=rows):
            entries.update(zip(batch.rows, results, strict=True))
        return entries

    by_row: dict[int, T] = {}
    for entries in workers.in_parts(model, list(enumerate(sequences)), collect_part):
        by_row |= entries
    return [by_row[row] for row in range(len(sequences))]


def total(
    model: Model,
    sequences: Sequence[Tokens],
    work: Callable[[Batch], T],
    *,
    share: Sharing = "all",
    cache: int | None = None,
    label: str | None = None,
) -> T:
    """The sum over all batches of what `work` gives: a number, array or tensor, or tuples, lists and dicts of them."""

    def add_part(part: Sequence[tuple[int, Tokens]]) -> T:
        sums: Any = None
        rows = [row for row, _ in part]
        for _, result in run(model, sequences, work, share=share, cache=cache, label=label, rows=rows):
            sums = result if sums is None else tree_map(operator.add, sums, result)
        return sums

    return workers.add_up(model, list(enumerate(sequences)), add_part)


def back_off(model: Model, failed_tokens: int, error: BaseException) -> None:
    """Halves the budget after memory ran out in a pass of so many tokens, or raises if that cannot help."""
    size = min(budget(model), failed_tokens)
    if size <= 1:
        raise _too_long(error) from None
    model.pass_tokens = size // 2
    message = f"Memory ran out, so model.pass_tokens is now {model.pass_tokens}."
    if not takes_any_layout(model.hf):  # a recording would hold a part of the failed pass
        raise WorkbenchError(f"{message} Run the block again.") from None
    warnings.warn(message, stacklevel=1)


def _too_long(error: BaseException) -> WorkbenchError:
    first_line = str(error).partition("\n")[0]
    return WorkbenchError(
        "Memory ran out on a single sequence. Use shorter ones, fewer layers or sites, or a smaller model or dtype. "
        + first_line
    )


@dataclass(frozen=True)
class Resume:
    """Start at `layer`, from the residual stream [batch, token, d_model] that entered it in an earlier pass."""

    layer: int
    stream: Tensor


def forward(
    model: Model, batch: Batch, *, grad: bool = False, resume: Resume | None = None, into: DynamicCache | None = None
) -> Tensor:
    """[node, width]: what the output head reads.

    With `grad`, whatever requires a gradient gets one, the weights too; see `frozen_weights`. An empty cache that is
    given as `into` receives the keys and values.
    """
    cache = into
    if batch.past:
        cache = DynamicCache() if into is None else into  # a new one each time, as a pass appends to it
        for layer, (keys, values) in enumerate(batch.past):
            cache.update(keys, values, layer)
    mask = packing.attention_mask(batch, model.hf, model.device)
    skipping = _reusing_streams(model, batch) if resume is None and into is None else _resumed(model, resume)
    with torch.set_grad_enabled(grad), skipping:
        hidden = call_model(model, batch.layout, mask, cache).flatten(0, 1)
    if grad and not hidden.requires_grad:  # `logits` follows this, and the head alone may be in training
        hidden.requires_grad_()
    return hidden


def logits(model: Model, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
    """Float32 logits for [n, width] states: [n, vocabulary], or only those of the [n, k] `tokens`.

    They have a gradient if the states have one.
    """
    head, tail = model.hf.get_output_embeddings(), model.structure.tail
    with torch.set_grad_enabled(hidden.requires_grad), without_autocast(hidden.device):
        if tail is None:  # the head ran with the model
            all_logits = hidden.float()
        elif tokens is not None and type(head) is nn.Linear and head.bias is None and not hooks_in(head):
            with align_module_device(head):  # an offloaded weight is otherwise on the meta device
                head_rows = head.weight[tokens.to(head.weight.device)].float()  # a margin needs only two
            return tail(torch.einsum("nd,nkd->nk", hidden.to(head_rows), head_rows))
        else:
            with onednn_matmuls(hidden.device), float32_head(head):
                all_logits = tail(head(hidden).float())
        return all_logits if tokens is None else all_logits.gather(1, tokens.to(all_logits.device))


class _ReachedHead(Exception):
    """Ends a pass at the output head."""


def call_model(model: Model, layout: TokenLayout, mask: Tensor | dict[str, Tensor], cache: Any) -> Tensor:
    """[batch, token, width]: one pass of the stock model, up to its output head."""
    hf, device = model.hf, model.device
    head = hf.get_output_embeddings()
    inputs = {"input_ids": layout.ids.to(device), "attention_mask": mask, "use_cache": cache is not None}
    if cache is not None:
        inputs["past_key_values"] = cache
    is_padded = isinstance(mask, Tensor) and mask.ndim == 2
    if cache is not None or not is_padded:  # padded rows keep the model's own numbering
        inputs["position_ids"] = layout.positions.clamp(min=0).to(device)
    states: list[Tensor] = []

    def stop(module: nn.Module, args: tuple[Tensor]) -> None:
        states.append(args[0])
        raise _ReachedHead

    _reset_dynamic_rope(hf, device)
    with eval_mode(model), using_layout(layout), onednn_matmuls(device), tree_attention(mask), centred_keys():
        if model.structure.tail is None:
            with float32_head(head):
                return torch.as_tensor(hf(**inputs, return_dict=True).logits)
        with head.register_forward_pre_hook(stop, prepend=True), suppress(_ReachedHead):
            hf(**inputs)
    return states.pop()


def _reset_dynamic_rope(hf: Any, device: torch.device) -> None:
    """Dynamic rope remembers the longest sequence that it has seen, until it sees a short one."""
    for layer_type, rope in packing.rope_settings(hf.config).items():
        if rope.get("rope_type") != "dynamic":
            continue
        one_token = torch.zeros(1, 1, device=device)
        arguments = [layer_type] if layer_type else []
        for module in hf.modules():
            if hasattr(module, "original_max_seq_len"):
                module.forward(one_token, one_token.long(), *arguments)


@contextmanager
def saving_streams(model: Model, layers: Iterable[int]) -> Iterator[dict[int, Resume | None]]:
    """Collects what a later pass needs in order to resume at each layer. It reads before any edit at that layer.

    Where the model cannot resume, each is None, and that pass runs from the start.
    """
    saved: dict[int, Resume | None] = dict.fromkeys(layers)
    with ExitStack() as stack:
        if model.structure.resumes:
            for layer in saved:

                def keep(module: nn.Module, args: Any, layer: int = layer) -> None:
                    saved[layer] = Resume(layer, args[0].detach().clone())

                block = model.hf.get_submodule(model.structure.blocks[layer])
                stack.enter_context(block.register_forward_pre_hook(keep, prepend=True))
        yield saved


@contextmanager
def _reusing_streams(model: Model, batch: Batch) -> Iterator[None]:
    """Inside `Streams.below`, a pass starts from what the same batch left earlier."""
    reuse = find_reuse(model, batch)
    if reuse is None:
        yield
        return
    resume = Resume(reuse.start, reuse.kept[reuse.start].clone()) if reuse.start else None
    with saving_streams(model, reuse.to_keep) as saved, _resumed(model, resume):
        yield
    reuse.kept.update({layer: kept.stream for layer, kept in saved.items() if kept is not None})


@contextmanager
def _resumed(model: Model, resume: Resume | None) -> Iterator[None]:
    """Earlier blocks become the identity. Slicing them off would shift the layer types of Qwen and Gemma."""
    with ExitStack() as stack:
        if resume is not None:
            *earlier, first = map(model.hf.get_submodule, model.structure.blocks[: resume.layer + 1])

            def inject(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
                return resume.stream, *args[1:]

            if all(takes_any_layout(block) for block in earlier):  # a recording there needs them run
                for block in earlier:
                    stack.enter_context(replaced(block, "forward", lambda stream, *args, **kwargs: stream))
                stack.enter_context(first.register_forward_pre_hook(inject, prepend=True))
        yield


@contextmanager
def eval_mode(model: Model) -> Iterator[None]:
    """Dropout is off for the block. So is cuDNN's attention, which plans anew for each shape, where ours all differ."""
    in_training = [module for module in model.hf.modules() if module.training]
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        torch.backends.cuda.enable_cudnn_sdp(False)
        for module in in_training:
            module.training = False
        yield
    finally:
        if had_cudnn:  # if it was off, another thread may have done that, and may have turned it on again since
            torch.backends.cuda.enable_cudnn_sdp(True)
        for module in in_training:
            module.training = True


@contextmanager
def frozen_weights(model: Model) -> Iterator[None]:
    """No weight requires a gradient in the block, so that a pass keeps only what the activations' gradients need."""
    weights = [weight for weight in model.hf.parameters() if weight.requires_grad]
    try:
        for weight in weights:
            weight.requires_grad_(False)
        yield
    finally:
        with torch.inference_mode(any(weight.is_inference() for weight in weights)):
            for weight in weights:
                weight.requires_grad_(True)


def plain_kernel(model: Model) -> AbstractContextManager[Any]:
    """Eager attention replaces, for a block, a kernel that we cannot see into, such as FlashAttention."""
    config = packing.text_config(model.hf.config)
    if config._attn_implementation in ("sdpa", "eager") or not model.hf._supports_attention_backend:
        return nullcontext()
    return replaced(config, "_attn_implementation_internal", "eager")
