"""The checks at load. Each is a short pass of the model, and whatever fails its check is switched off."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from workbench.hooks.hooks import without_hooks
from workbench.hooks.layout import TokenLayout
from workbench.model.discovery import PARTS, discover
from workbench.model.families import FAMILIES
from workbench.model.hooking import hooked
from workbench.model.sites import site_name
from workbench.model.structure import BATCHING, DECODING, HOOKS, PACKING, SCORING, Kind, Structure, Tail
from workbench.model.trace import Trace
from workbench.running import runner
from workbench.running.arithmetic import without_autocast
from workbench.running.packing import FULL, SLIDING, Tokens, context_length, layer_types, padded, text_config, trees
from workbench.running.row_cache import RowCache
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import differ, is_out_of_memory, replaced

if TYPE_CHECKING:
    from workbench.model.model import Model

_TRACED_TOKENS = 7
_ONE_BATCH = 100  # a budget of tokens that holds all the rows of a check
_TINY, _HUGE = 2.0**-20, 2.0**60  # logits that show a scale and a cap


def check_structure(model: Model) -> Structure:
    """Traces a model and checks what was found. It leaves the model, its hooks and the random state as they were."""
    hf = model.hf
    if any(weight.is_meta for weight in hf.parameters()) and not hasattr(hf, "_hf_hook"):
        raise WorkbenchError("The model's weights are on the meta device, so it cannot run. Load them first.")
    model = copy.copy(model)  # the checks run on a structure that is not yet known to hold
    model.structure = Structure()
    model.pass_tokens = runner.CPU_BUDGET
    has_hook_on_logits = bool(hf._forward_hooks)  # a user's, which would not run if the pass stopped at the head

    with _plain_passes(model):
        reason = _failure(_trace, model)
        if reason:
            model.structure = Structure(off={HOOKS: reason})
        structure = model.structure
        structure.softcap = getattr(text_config(hf.config), "final_logit_softcapping", None)
        if has_hook_on_logits:
            structure.tail = None
        if HOOKS not in structure.off:
            reason = _failure(_check_sites, model)
            if reason:
                _switch_off_hooks(structure, reason)
        with _short_windows(model):
            _check_shortcuts(model)
    if SCORING in structure.off:
        _switch_off_hooks(structure, structure.off[SCORING])
    _check_parts(model)
    return structure


def _switch_off_hooks(structure: Structure, reason: str) -> None:
    structure.off[HOOKS] = reason
    structure.sites = []


@contextmanager
def _plain_passes(model: Model) -> Iterator[None]:
    """For the block, nothing that the caller has set up changes a pass."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(model.device),
        runner.eval_mode(model),
        without_hooks(model.hf),
        torch.random.fork_rng(devices=[]),  # some families draw for layer dropout even now
        runner.plain_kernel(model),
    ):
        yield


def _short_windows(model: Model) -> AbstractContextManager[None]:
    """A real sliding window is longer than any check, so the model gets one that is not."""
    config = text_config(model.hf.config)
    if getattr(config, "sliding_window", None):
        return replaced(config, "sliding_window", 6)
    return nullcontext()


def _failure(check: Callable[..., str | None], *args: Any) -> str | None:
    """Why a check fails, if it does. A model that cannot take a check fails it."""
    try:
        return check(*args)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        return f"its check raised {type(error).__name__} ({first_line:.200})"


def _sequence(model: Model, numbers: Iterable[int]) -> Tokens:
    """Arbitrary tokens, one for each number, as far as the model's context holds them."""
    vocabulary = model.hf.get_input_embeddings().num_embeddings
    ids = tuple((11 + 37 * number) % vocabulary for number in numbers)
    ids = ids[: context_length(model.hf.config)]
    return Tokens(ids, len(ids))


class _HeadCall(NamedTuple):
    """One call of the output head in the traced pass."""

    token_shape: torch.Size  # of its input, without the width
    logits: Tensor  # flat; what the model got in place of its output


def _trace(model: Model) -> None:
    """One pass finds the sites. The head's output is replaced in it, to see what the model does with logits."""
    hf, head = model.hf, model.hf.get_output_embeddings()
    ids = torch.tensor([_sequence(model, range(_TRACED_TOKENS)).ids], device=model.device)
    trace = Trace(ids)
    head_calls: list[_HeadCall] = []

    def send_known_logits(module: Any, args: Any, output: Tensor) -> Tensor:
        logits = torch.linspace(-50, 50, output.numel(), dtype=torch.float32, device=output.device)
        logits[0], logits[1] = _TINY, _HUGE
        head_calls.append(_HeadCall(args[0].shape[:-1], logits.clone()))
        return logits.view(output.shape)

    with ExitStack() as stack:
        stack.enter_context(trace.watching(hf))
        if head is not None:
            stack.enter_context(head.register_forward_hook(send_known_logits))
        mask = torch.ones(ids.shape, dtype=torch.long, device=ids.device)
        returned = hf(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True).logits

    structure = discover(hf, trace, model.parts)
    saw_no_mlp = not structure.missing and not any(layer.neurons for layer in structure.layers)
    if saw_no_mlp and model.supported:  # as with a linear activation function; the table knows where the neurons are
        structure = discover(hf, trace, {"neurons": FAMILIES[hf.config.model_type].down} | model.parts)
    if len(head_calls) == 1:
        (sent,) = head_calls
        if sent.token_shape == ids.shape and sent.logits.numel() == returned.numel():
            structure.tail = _fit_tail(sent.logits.cpu(), returned.flatten().cpu())
    model.structure = structure


def _fit_tail(sent: Tensor, returned: Tensor) -> Tail | None:
    """The scale and the cap that turn the head's logits into the model's, if those two explain all of them."""
    scale = float(returned[0]) / _TINY
    largest = float(returned[1])
    is_capped = largest < scale * _HUGE / 2
    tail = Tail(scale=1.0 if abs(scale - 1) < 1e-6 else scale, cap=largest if is_capped else None)
    return tail if torch.allclose(tail(sent), returned.float(), rtol=1e-4, atol=1e-5) else None


class _Sum(NamedTuple):
    """A claim about one block, by kinds of site: the stream at `end` is that at `start` plus the `outputs`."""

    start: str
    outputs: list[str]
    end: str

    @property
    def suspects(self) -> list[str]:
        """The sites to switch off if it fails. A block's input is beyond doubt."""
        return self.outputs if self.start == Kind.RESID_PRE else [self.start, *self.outputs]


def _claimed_sums(kinds: Container[str]) -> list[_Sum]:
    """For a block that has sites of these kinds."""
    on_stream = [kind for kind in (Kind.RESID_PRE, Kind.RESID_MID, Kind.RESID_POST) if kind in kinds]
    added_in_turn = [[Kind.ATTN_OUT], [Kind.MLP_OUT]] if Kind.RESID_MID in kinds else [[Kind.ATTN_OUT, Kind.MLP_OUT]]
    sums = []
    for (start, end), added in zip(pairwise(on_stream), added_in_turn, strict=False):
        outputs = [kind for kind in added if kind in kinds]
        if outputs:
            sums.append(_Sum(start, outputs, end))
    return sums


def _check_sites(model: Model) -> None:
    """Every site must fire at its width, and attention's and the MLP's outputs must add to the stream as they claim.

    The stream is set to random values where it enters, and the outputs to values that cancel it. Then all tokens must
    look alike at the next site on the stream, even if a norm comes first.
    """
    structure = model.structure
    sequence = _sequence(model, range(_TRACED_TOKENS))
    shape = (1, len(sequence.ids), structure.d_model)
    generator = torch.Generator().manual_seed(0)
    new_values: dict[tuple[int, str], Tensor] = {}  # by layer and kind
    sum_ending_at: dict[tuple[int, str], _Sum] = {}
    for layer, sites in enumerate(structure.sites):
        for claim in _claimed_sums(sites):
            *drawn, cancelling = claim.start, *claim.outputs
            for kind in drawn:  # quarters are exact in any dtype
                new_values[layer, kind] = torch.randint(-8, 9, shape, generator=generator) / 4
            new_values[layer, cancelling] = -torch.stack([new_values[layer, kind] for kind in drawn]).sum(0)
            sum_ending_at[layer, claim.end] = claim

    failed: list[tuple[int, _Sum]] = []

    def test_and_replace(layer: int, kind: str, value: Tensor, layout: TokenLayout) -> Tensor | None:
        if (layer, kind) in sum_ending_at:
            ones_if_alike = 1 + value.float() - value[:, :1].float()  # `differ` is relative, so zeros would not do
            if differ(ones_if_alike, torch.ones(value.shape), model.hf.dtype):
                failed.append((layer, sum_ending_at[layer, kind]))
        if (layer, kind) in new_values:
            return new_values[layer, kind].to(value.device)
        return None

    hooks = {}
    for layer, sites in enumerate(structure.sites):
        for kind in sites:
            hooks[site_name(layer, kind)] = partial(test_and_replace, layer, kind)
    with hooked(model, hooks):
        runner.forward(model, next(padded([sequence], _TRACED_TOKENS)))
    for layer, claim in failed:
        for kind in claim.suspects:
            structure.drop(layer, kind, "the residual stream is not the plain sum of attention's and the MLP's outputs")


def _check_shortcuts(model: Model) -> None:
    """Each shortcut must give what the model gives for a sequence on its own. Each builds on those before it."""
    off = model.structure.off
    checks = _ShortcutChecks(model)
    for ability, check in ((SCORING, checks.padding), (PACKING, checks.packing), (DECODING, checks.decoding)):
        known_reason = off.get(SCORING) or off.get(BATCHING) or off.get(PACKING) or off.get(ability)
        reason = known_reason or _failure(check)
        if reason:
            off[ability] = reason


class _ShortcutChecks:
    """Checks on three rows of different lengths that start alike. Each returns why it failed, if it did."""

    SHARED = 3  # the rows' leading tokens that are the same
    CACHED = 2  # of those, the ones that the check of packing computes up front

    def __init__(self, model: Model) -> None:
        self.model = model
        endings = (range(3, 12), range(12, 17), range(17, 21))
        self.rows = [_sequence(model, [*range(self.SHARED), *ending]) for ending in endings]
        self.expected: list[Tensor] = []  # each row's [token, width] final states, which `padding` finds

    def _differ(self, one: Tensor, other: Tensor) -> bool:
        return differ(one, other, self.model.hf.dtype)

    def padding(self) -> str | None:
        (together,) = padded(self.rows, _ONE_BATCH)
        (last_alone,) = padded(self.rows[-1:], _ONE_BATCH)
        states = runner.forward(self.model, together)
        self.expected = [states[nodes] for nodes in together.nodes]
        if self._differ(self.expected[0][: self.SHARED], self.expected[1][: self.SHARED]):
            return "a token's output depends on the tokens after it, so it is not a causal model"
        if self._differ(self.expected[-1], runner.forward(self.model, last_alone)):
            self.model.structure.off[BATCHING] = "a sequence's output depends on the others in its batch"
        return None

    def packing(self) -> str | None:
        """Short checks cannot show what happens far back, so only the attention that transformers shares is packed."""
        hf = self.model.hf
        other_types = layer_types(hf.config) - {FULL, SLIDING}
        if other_types:
            return f"it has layers of type {min(other_types)}"
        if hf._is_stateful:
            return "it is recurrent"
        if not hf._supports_attention_backend:
            return "it has its own code for attention"

        past = runner.run_prefix(self.model, self.rows[0].ids[: self.CACHED])
        (batch,) = trees(self.rows, _ONE_BATCH, cached=self.CACHED, past=past)
        if any(keys.shape != values.shape for keys, values in batch.past):
            self.model.structure.off[DECODING] = "its keys and values differ in width"
        states = runner.forward(self.model, batch)
        for row, nodes in zip(batch.rows, batch.nodes, strict=True):
            if self._differ(states[nodes], self.expected[row][self.CACHED :]):
                return "packed rows differ from padded ones"
        return None

    def decoding(self) -> str | None:
        cache = RowCache(self.model, [row.ids[:-1] for row in self.rows], room=1)
        before_last = cache.hidden
        cache.step(torch.tensor([row.ids[-1] for row in self.rows]))
        last_two = torch.stack([before_last, cache.hidden], dim=1)  # [row, 2, width]
        if self._differ(last_two, torch.stack([states[-2:] for states in self.expected])):
            return "cached steps differ from a whole pass"
        self.model.structure.cached_entries = sum(2 * layer.keys[0, :, 0].numel() for layer in cache.layers)
        return None


def _check_parts(model: Model) -> None:
    """What the user named must work, or they would not notice that it was left out."""
    for part, path in model.parts.items():
        reason = _why_unused(model, PARTS[part], path)
        if reason:
            raise WorkbenchError(f"parts names {path!r} as {part}, but {reason}. print(hf_model) lists the modules.")


def _why_unused(model: Model, kind: str, path: str) -> str | None:
    """Why no block has a site of this kind at a path from the block. None if one has."""
    structure = model.structure
    if HOOKS in structure.off:
        return structure.off[HOOKS]
    if kind == HOOKS:  # the path is that of the blocks themselves
        return None
    full_paths = {f"{block}.{path}" for block in structure.blocks}
    if any(kind in sites and sites[kind].path in full_paths for sites in structure.sites):
        return None
    if any(module_path in full_paths for module_path, _ in model.hf.named_modules()):
        for (_, missing_kind), reason in structure.missing.items():
            if missing_kind == kind:
                return reason
    return "no block has a module at that path that runs"
