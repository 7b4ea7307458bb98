"""The checks at load. Each is a short pass of the model, and whatever fails its check is switched off."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from workbench.core import attention_rules, runner
from workbench.core.anatomy import FAMILIES
from workbench.core.discovery import PARTS, discover
from workbench.core.hooks import hooked, without_hooks
from workbench.core.model import ModelBase, eval_mode
from workbench.core.packing import padded, trees
from workbench.core.positions import TokenLayout
from workbench.core.precision import without_autocast
from workbench.core.row_cache import prefill
from workbench.core.sites import site_name
from workbench.core.structure import (
    ATTN_OUT,
    BATCHING,
    DECODING,
    HOOKS,
    MLP_OUT,
    PACKING,
    RESID_MID,
    RESID_POST,
    RESID_PRE,
    SCORING,
    Structure,
    Tail,
)
from workbench.core.tensors import differ
from workbench.core.tokens import Tokens
from workbench.core.trace import Trace
from workbench.support.errors import WorkbenchError, is_out_of_memory

_TRACED = 7  # tokens
_TINY, _HUGE = 2.0**-20, 2.0**60  # logits that show a scale and a cap


def check_structure(model: ModelBase) -> Structure:
    """It leaves the model, its hooks and the random state as they were."""
    hf, model = model.hf, copy.copy(model)
    if any(weight.is_meta for weight in hf.parameters()) and not hasattr(hf, "_hf_hook"):
        raise WorkbenchError("The model's weights are on the meta device, so it cannot run. Load them first.")
    model.structure, model.pass_tokens = Structure(), runner.CPU_BUDGET
    changes_logits = bool(hf._forward_hooks)  # a user's hook, which would not run if the pass stopped at the head
    with _plain(model):
        if reason := _failure(_trace, model):
            model.structure = Structure(off={HOOKS: reason})
        found = model.structure
        found.softcap, found.tail = attention_rules.softcap(hf.config), None if changes_logits else found.tail
        if HOOKS not in found.off and (reason := _failure(_check_sites, model)):
            found.off[HOOKS], found.places = reason, []
        with _short_windows(model):
            _check_shortcuts(model)
    if SCORING in found.off:
        found.off[HOOKS], found.places = found.off[SCORING], []
    _check_parts(model)
    return found


@contextmanager
def _plain(model: ModelBase) -> Iterator[None]:
    with ExitStack() as stack:
        for block in (torch.inference_mode(False), torch.no_grad(), without_autocast(model.device), eval_mode(model)):
            stack.enter_context(block)
        stack.enter_context(without_hooks(model.hf))
        stack.enter_context(torch.random.fork_rng(devices=[]))  # some families draw for layer dropout even now
        stack.enter_context(attention_rules.plain_kernel(model.hf))
        yield


@contextmanager
def _short_windows(model: ModelBase) -> Iterator[None]:
    """A real sliding window is longer than any check, so the model gets one that is not."""
    config = attention_rules.text_config(model.hf.config)
    with patch.dict(vars(config), {"sliding_window": 6} if getattr(config, "sliding_window", None) else {}):
        yield


def _failure(check: Callable[..., str | None], *args: Any) -> str | None:
    """Why a check fails, if it does. A model that cannot take a check fails it."""
    try:
        return check(*args)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        return f"its check raised {type(error).__name__} ({first_line:.200})"


def _trace(model: ModelBase) -> None:
    """One pass finds the sites. The head's output is replaced in it, to see what the model does with logits."""
    hf, head = model.hf, model.hf.get_output_embeddings()
    ids = torch.tensor([_sequence(model, range(_TRACED)).ids], device=model.device)
    trace, sent = Trace(ids), []

    def replace(module: Any, args: Any, output: Tensor) -> Tensor:
        logits = torch.linspace(-50, 50, output.numel(), dtype=torch.float32, device=output.device)
        logits[0], logits[1] = _TINY, _HUGE
        sent.append((args[0].shape[:-1], logits.clone()))
        return logits.view(output.shape)

    with ExitStack() as stack:
        stack.enter_context(trace.watching(hf))
        if head is not None:
            stack.enter_context(head.register_forward_hook(replace))
        mask = torch.ones(ids.shape, dtype=torch.long, device=ids.device)
        logits = hf(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True).logits
    model.structure = found = discover(hf, trace, model.parts)
    if model.supported and not found.missing and not any(layer.neurons for layer in found.layers):
        model.structure = discover(hf, trace, {"neurons": FAMILIES[hf.config.model_type].down} | model.parts)
    if len(sent) == 1 and sent[0][0] == ids.shape and logits.numel() == sent[0][1].numel():
        model.structure.tail = _tail(sent[0][1].cpu(), logits.flatten().cpu())


def _tail(sent: Tensor, got: Tensor) -> Tail | None:
    scale, top = float(got[0]) / _TINY, float(got[1])
    tail = Tail(1.0 if abs(scale - 1) < 1e-6 else scale, top if top < scale * _HUGE / 2 else None)
    return tail if torch.allclose(tail(sent), got.float(), rtol=1e-4, atol=1e-5) else None


def _check_sites(model: ModelBase) -> None:
    """Every site must fire at its width, and attention's and the MLP's outputs must add to the stream as they claim.

    The stream is set to random values where it enters, and the outputs to values that cancel it. Then all tokens must
    look alike at the next site on the stream, even if a norm comes first.
    """
    found, generator = model.structure, torch.Generator().manual_seed(0)
    sequence = _sequence(model, range(_TRACED))
    hooks: dict[str, Any] = {}
    failed: list[tuple[int, list[str]]] = []

    def visit(layer: int, new: Tensor | None, tested: list[str], value: Tensor, layout: TokenLayout) -> Tensor | None:
        if tested and differ(1 + value.float() - value[:, :1].float(), torch.ones(value.shape), model.hf.dtype):
            failed.append((layer, tested))
        return None if new is None else new.to(value.device)

    def draw() -> Tensor:
        return (
            torch.randint(-8, 9, (1, len(sequence.ids), found.d_model), generator=generator) / 4
        )  # exact in any dtype

    for layer, own in enumerate(found.places):
        values: dict[str, Tensor] = {}
        tests = {}
        ends = [kind for kind in (RESID_PRE, RESID_MID, RESID_POST) if kind in own]
        stretches = [[ATTN_OUT], [MLP_OUT]] if RESID_MID in own else [[ATTN_OUT, MLP_OUT]]
        for start, end, kinds in zip(ends, ends[1:], stretches, strict=False):
            added = [start, *(kind for kind in kinds if kind in own)]
            if len(added) > 1:
                values |= {kind: draw() for kind in added[:-1]}
                values[added[-1]] = -torch.stack([values[kind] for kind in added[:-1]]).sum(0)
                tests[end] = added[start == RESID_PRE :]
        hooks |= {site_name(layer, kind): partial(visit, layer, values.get(kind), tests.get(kind, [])) for kind in own}
    with hooked(model, hooks):
        runner.forward(model, next(padded([sequence], _TRACED)))
    for layer, kinds in failed:
        for kind in kinds:
            found.drop(layer, kind, "the residual stream is not the plain sum of attention's and the MLP's outputs")


def _sequence(model: ModelBase, numbers: Any) -> Tokens:
    size = model.hf.get_input_embeddings().num_embeddings
    ids = tuple((11 + 37 * number) % size for number in numbers)[: attention_rules.context_length(model.hf.config)]
    return Tokens(ids, len(ids))


def _check_shortcuts(model: ModelBase) -> None:
    """Each shortcut must give what the model gives for a sequence on its own."""
    off = model.structure.off
    rows = [_sequence(model, [0, 1, 2, *rest]) for rest in (range(3, 12), range(12, 17), range(17, 21))]
    expected: list[Tensor] = []

    def check_padding() -> str | None:
        (batch,), (alone,) = padded(rows, 100), padded(rows[-1:], 100)
        states = runner.forward(model, batch)
        expected.extend(states[nodes] for nodes in batch.nodes)
        if differ(expected[0][:3], expected[1][:3], model.hf.dtype):
            return "a token's output depends on the tokens after it, so it is not a causal model"
        if differ(expected[-1], runner.forward(model, alone), model.hf.dtype):
            off[BATCHING] = "a sequence's output depends on the others in its batch"
        return None

    for ability, check in (
        (SCORING, check_padding),
        (PACKING, partial(_check_packing, model, rows, expected)),
        (DECODING, partial(_check_decoding, model, rows, expected)),
    ):
        if reason := off.get(SCORING) or off.get(BATCHING) or off.get(PACKING) or off.get(ability) or _failure(check):
            off[ability] = reason


def _check_packing(model: ModelBase, rows: list[Tokens], expected: list[Tensor]) -> str | None:
    """Short checks cannot show what happens far back, so only the attention that transformers shares is packed."""
    if other := attention_rules.layer_types(model.hf.config) - {attention_rules.FULL, attention_rules.SLIDING}:
        return f"it has layers of type {min(other)}"
    if model.hf._is_stateful or not model.hf._supports_attention_backend:
        return "it is recurrent" if model.hf._is_stateful else "it has its own code for attention"
    (batch,) = trees(rows, 100, cached=2, past=runner.prefix(model, rows[0].ids[:2]))
    if any(keys.shape != values.shape for keys, values in batch.past):
        model.structure.off[DECODING] = "its keys and values differ in width"
    states = runner.forward(model, batch)
    pairs = zip(batch.rows, batch.nodes, strict=True)
    if any(differ(states[nodes], expected[row][2:], model.hf.dtype) for row, nodes in pairs):
        return "packed rows differ from padded ones"
    return None


def _check_decoding(model: ModelBase, rows: list[Tokens], expected: list[Tensor]) -> str | None:
    first, cache, hashes = prefill(model, [row.ids[:-1] for row in rows], 1)
    ends, ids = torch.tensor([len(row.ids) - 1 for row in rows]), torch.tensor([row.ids[-1:] for row in rows])
    mask = (torch.arange(int(ends.max()) + 1).flip(0) <= ends[:, None]).long().to(model.device)
    layout = TokenLayout(ids, ends[:, None], hashes[:, None], ends, ends, "steps", True)
    found = torch.stack([first, runner.call(model, layout, mask, cache)[:, 0]], dim=1)
    if differ(found, torch.stack([own[-2:] for own in expected]), model.hf.dtype):
        return "cached steps differ from a whole pass"
    model.structure.cached_entries = sum(2 * layer.keys[0, :, 0].numel() for layer in cache.layers)
    return None


def _check_parts(model: ModelBase) -> None:
    """What the user named must work, or they would not notice that it was left out."""
    found = model.structure
    for part, path in model.parts.items():
        kind = PARTS[part]
        named = [f"{block}.{path}" for block in found.blocks]
        used = kind == HOOKS or any(kind in own and own[kind].path in named for own in found.places)
        if HOOKS in found.off or not used:
            exists = not dict(model.hf.named_modules()).keys().isdisjoint(named)
            reasons = [
                found.off.get(HOOKS),
                *(why for (_, own), why in found.missing.items() if own == kind and exists),
            ]
            reason = next(filter(None, reasons), "no block has a module at that path that runs")
            raise WorkbenchError(f"parts names {path!r} as {part}, but {reason}. print(hf_model) lists the modules.")
