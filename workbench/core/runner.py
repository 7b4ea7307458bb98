"""Runs many sequences through a model, computing each shared token once.

    for batch in batches(model, sequences):
        hidden = forward(model, batch)        # [node, width]
        logits(model, hidden[batch.last])

`batches` packs where that is exact, and otherwise gives the plain padded rows that tests use as the reference.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar
from unittest.mock import patch

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import DynamicCache

from workbench.core import attention_rules
from workbench.core.hooks import hooked, hooks_in, packable
from workbench.core.model import ModelBase, eval_mode
from workbench.core.onednn import onednn_matmuls
from workbench.core.packing import Batch, Past, common_prefix, padded, tree_mask, trees
from workbench.core.positions import TokenLayout, using_layout
from workbench.core.precision import centred_keys, float32_head, without_autocast
from workbench.core.sites import site_layer
from workbench.core.structure import BATCHING, PACKING, SCORING
from workbench.core.tokens import Tokens
from workbench.core.tracking import Tracker
from workbench.core.tree_attention import tree_attention
from workbench.support.errors import WorkbenchError, check_count, is_out_of_memory
from workbench.support.progress import progress

# Attention over a tree costs the square of its size, so on a CPU trees stay small.
CPU_BUDGET, GPU_BUDGET = 384, 2048
# A tree's mask takes memory by the square too. Past these lengths, sequences run as padded rows, which need none.
MAX_OWN, MAX_TRUNK = 2048, 4096  # one sequence's tokens after those that all share; shared ones that are not cached
MIN_CACHED = 8  # a shorter prefix is not worth a pass of its own

Sharing = Literal["all", "prefix", "none"]
T = TypeVar("T")


@dataclass(frozen=True)
class Resume:
    """Start at `layer`, from the residual stream [batch, token, d_model] that entered it in an earlier pass."""

    layer: int
    stream: Tensor


def batches(
    model: ModelBase,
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


def run(
    model: ModelBase,
    sequences: Sequence[Tokens],
    work: Callable[[Batch], T],
    *,
    share: Sharing = "all",
    cache: int | None = None,
    label: str | None = None,
) -> Iterator[tuple[Batch, T]]:
    """Each of the `batches`, with what `work` gives for it. If memory runs out, the rest run on half the budget."""
    left = dict.fromkeys(range(len(sequences)))
    with progress(label or "Running", len(sequences)) as bar:
        bar.disable |= label is None
        while rows := list(left):
            size, reason = budget(model), None
            try:
                plan = _plan(model, [sequences[row] for row in rows], share, cache)
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):  # in the prefix that all share, which no budget shortens
                    _back_off(model, size, 1, str(error))
                raise
            for planned in plan:
                batch = replace(planned, rows=[rows[at] for at in planned.rows])
                try:
                    result = work(batch)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    size, reason = min(size, batch.layout.ids.numel()), str(error)
                    break  # out of this clause, which holds on to the pass's tensors
                yield batch, result
                del result
                for row in batch.rows:
                    del left[row]
                bar.update(len(batch.rows))
            if reason is not None:
                _back_off(model, size, len(batch.rows), reason)


def _back_off(model: ModelBase, size: int, sequences: int, reason: str) -> None:
    if sequences == 1 or size <= 1:
        raise WorkbenchError(
            "Memory ran out on a single sequence. Use shorter ones, fewer layers or sites, or a smaller model or "
            f"dtype. {reason.partition(chr(10))[0]}"
        )
    model.pass_tokens = size // 2
    message = f"Memory ran out, so model.pass_tokens is now {model.pass_tokens}."
    if not packable(model.hf):  # a recording would hold a part of the failed pass
        raise WorkbenchError(f"{message} Run the block again.")
    warnings.warn(message, stacklevel=1)


def budget(model: ModelBase) -> int:
    """The tokens of one pass."""
    if model.pass_tokens is not None:
        return check_count("pass_tokens", model.pass_tokens)
    return CPU_BUDGET if model.device.type == "cpu" else GPU_BUDGET


def may_pack(model: ModelBase) -> bool:
    """Whether its attention takes our masks, and its hooks any layout."""
    kernel = attention_rules.text_config(model.hf.config)._attn_implementation
    return PACKING not in model.structure.off and kernel in ("sdpa", "eager") and packable(model.hf)


def _plan(model: ModelBase, sequences: Sequence[Tokens], share: Sharing, cache: int | None) -> Iterator[Batch]:
    if model.structure.softcap != attention_rules.softcap(model.hf.config):
        del model.structure  # it is checked again
    model.structure.require(SCORING, model.name)
    size, limit = budget(model), attention_rules.rope_limit(model.hf.config)
    lengths = [len(path) for sequence in sequences for path in sequence.paths]
    if BATCHING in model.structure.off or (limit is not None and any(length >= limit for length in lengths)):
        return padded(sequences, budget=0)
    if share == "none" or len(lengths) == 1 or not may_pack(model):
        return padded(sequences, size)
    common = common_prefix(sequences)
    cached = common if cache is None else min(common, cache)
    if (
        max(len(each.ids) + sum(map(len, each.branches)) for each in sequences) - common > MAX_OWN
        or common - cached > MAX_TRUNK
    ):
        return padded(sequences, size)
    if cached < MIN_CACHED:
        return trees(sequences, size, share=share == "all")
    return trees(sequences, size, share=share == "all", cached=cached, past=prefix(model, sequences[0].ids[:cached]))


def alone(model: ModelBase, sequence: Tokens, cache: int) -> Batch:
    """One sequence that will run many times, with up to `cache` leading tokens computed now."""
    first = next(_plan(model, [sequence] * 2, "all", cache))  # two copies share everything, if the model can share
    return next(
        padded([sequence], 0) if first.sees is None else trees([sequence], 0, cached=first.cached, past=first.past)
    )


def prefix(model: ModelBase, ids: tuple[int, ...]) -> Past:
    cache = DynamicCache()  # built without the config: a sliding cache would drop keys that our mask indexes
    forward(model, next((trees if len(ids) <= CPU_BUDGET else padded)([Tokens(ids, len(ids))], len(ids))), into=cache)
    return [(layer.keys, layer.values) for layer in cache.layers]


def forward(
    model: ModelBase,
    batch: Batch,
    *,
    grad: bool = False,
    train: bool = False,
    resume: Resume | None = None,
    into: DynamicCache | None = None,
) -> Tensor:
    """[node, width]: what the output head reads. `grad` lets activations be differentiated; `train`, weights too.

    An empty cache that is given as `into` receives the keys and values.
    """
    cache = DynamicCache() if batch.past and into is None else into  # a new one each time, as a pass appends to it
    for layer, (keys, values) in enumerate(batch.past):
        cache.update(keys, values, layer)  # type: ignore[union-attr]
    with torch.set_grad_enabled(grad or train), _resumed(model, resume):
        return call(model, batch.layout, _mask(model, batch), cache, train).flatten(0, 1)


class _Stop(Exception):
    """Ends a pass early."""


class _AtHead(Exception):
    pass


def read_sites(model: ModelBase, batch: Batch, names: Iterable[str], resume: Resume | None = None) -> dict[str, Tensor]:
    """The [batch, token, ...] activations at some sites, in the order in which they run.

    The pass stops once it has them all, unless that would keep another block's hooks from firing.
    """
    layers = {name: site_layer(name) for name in names}
    earlier = model.structure.blocks[: max(layer or 0 for layer in layers.values())]
    certain = {id(hook) for path in earlier for hook in hooks_in(model.hf.get_submodule(path))}
    others = [hook for hook in hooks_in(model.hf) if id(hook) not in certain and not isinstance(hook, Tracker)]
    may_stop = None not in layers.values() and not others
    found: dict[str, Tensor] = {}

    def keep(name: str, value: Tensor, layout: TokenLayout) -> None:
        found[name] = value
        if may_stop and len(found) == len(layers):
            raise _Stop

    with hooked(model, {name: partial(keep, name) for name in layers}, reads=True), suppress(_Stop):
        forward(model, batch, resume=resume)
    return found


def _mask(model: ModelBase, batch: Batch) -> Tensor | dict[str, Tensor]:
    if batch.sees is None:
        return (batch.layout.positions >= 0).long().to(model.device)
    if isinstance(windows := attention_rules.windows(model.hf.config), dict):
        return {kind: tree_mask(batch, window, model.hf.dtype).to(model.device) for kind, window in windows.items()}
    return tree_mask(batch, windows, model.hf.dtype).to(model.device)


def call(
    model: ModelBase, layout: TokenLayout, mask: Tensor | dict[str, Tensor], cache: Any, train: bool = False
) -> Tensor:
    """One pass of the model, up to its output head."""
    hf, device, head = model.hf, model.device, model.hf.get_output_embeddings()
    inputs = {"input_ids": layout.ids.to(device), "attention_mask": mask, "use_cache": cache is not None}
    if cache is not None:
        inputs["past_key_values"] = cache
    if cache is not None or not isinstance(mask, Tensor) or mask.ndim > 2:  # padded rows keep the model's own numbering
        inputs["position_ids"] = layout.positions.clamp(min=0).to(device)
    states: list[Tensor] = []

    def stop(module: nn.Module, args: tuple[Tensor]) -> None:
        states.append(args[0])
        raise _AtHead

    attention_rules.reset_rope(hf, device)
    with eval_mode(model), using_layout(layout), onednn_matmuls(device, train), tree_attention(mask), centred_keys():
        if model.structure.tail is None:
            with float32_head(head):
                return torch.as_tensor(hf(**inputs, return_dict=True).logits)
        with head.register_forward_pre_hook(stop, prepend=True), suppress(_AtHead):
            hf(**inputs)
    return states.pop()


@contextmanager
def saving_streams(model: ModelBase, layers: Iterable[int]) -> Iterator[dict[int, Resume | None]]:
    """Collects what a later pass needs in order to resume at each layer. It reads before any edit at that layer.

    Where the model cannot resume, each is None, and that pass runs from the start.
    """
    kept: dict[int, Resume | None] = dict.fromkeys(layers)
    with ExitStack() as stack:
        for layer in kept if model.structure.resumes else ():

            def keep(module: nn.Module, args: Any, layer: int = layer) -> None:
                kept[layer] = Resume(layer, args[0].detach().clone())

            block = model.hf.get_submodule(model.structure.blocks[layer])
            stack.enter_context(block.register_forward_pre_hook(keep, prepend=True))
        yield kept


@contextmanager
def _resumed(model: ModelBase, resume: Resume | None) -> Iterator[None]:
    """Earlier blocks become the identity. Slicing them off would shift the layer types of Qwen and Gemma."""
    with ExitStack() as stack:
        blocks = [model.hf.get_submodule(path) for path in model.structure.blocks] if resume else []
        if resume is not None and all(map(packable, blocks[: resume.layer])):  # a recording there needs them run
            for block in blocks[: resume.layer]:
                stack.enter_context(patch.object(block, "forward", lambda stream, *args, **kwargs: stream))
            inject = blocks[resume.layer].register_forward_pre_hook(
                lambda module, args: (resume.stream, *args[1:]), prepend=True
            )
            stack.enter_context(inject)
        yield


def logits(model: ModelBase, hidden: Tensor, tokens: Tensor | None = None, *, train: bool = False) -> Tensor:
    """Float32 logits for [n, width] states: [n, vocabulary], or only those of the [n, k] `tokens`."""
    head, tail = model.hf.get_output_embeddings(), model.structure.tail
    if tail is None:
        return hidden.float() if tokens is None else hidden.float().gather(1, tokens.to(hidden.device))
    with torch.set_grad_enabled(hidden.requires_grad), without_autocast(hidden.device):
        # A margin needs only two rows of the head.
        if tokens is not None and type(head) is nn.Linear and head.bias is None and not (train or hooks_in(head)):
            with align_module_device(head):  # an offloaded weight is otherwise on the meta device
                rows = head.weight.detach()[tokens.to(head.weight.device)].float()
            return tail(torch.einsum("nd,nkd->nk", hidden.to(rows), rows))
        with onednn_matmuls(hidden.device, train), float32_head(head):
            full = tail(head(hidden).float())
        return full if tokens is None else full.gather(1, tokens.to(full.device))
