"""Replacing the activations of chosen units."""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import Tensor

from workbench.causal.activations import running, slot_means, token_activations
from workbench.causal.edits import Edit
from workbench.causal.units import Unit, Units, by_site, check_units
from workbench.core.hooks import Hook, editing
from workbench.core.positions import Positions, TokenLayout, mix_bits
from workbench.core.tokens import Tokens
from workbench.inputs.cases import Case
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model, check_model
from workbench.measure.margins import case_sequences
from workbench.measure.windows import take, text_windows
from workbench.support.errors import WorkbenchError, check_choice, check_number, check_seed

Mode = Literal["zero", "mean", "position mean", "resample", "scale", "set"]
MODES = ("zero", "mean", "position mean", "resample", "scale", "set")

_DONOR_TOKENS = 8192  # resampling keeps the activations of this many reference tokens in memory


def ablate(
    model: Model,
    units: Units,
    *,
    mode: Mode = "zero",
    value: float | None = None,
    reference: Text | None = None,
    positions: Positions = "all",
    seed: int = 0,
) -> AbstractContextManager[None]:
    """Change some units in a `with` block. This affects `wb` functions, `model.hf(...)` and generation alike.

        with wb.ablate(model, [wb.Neuron(layer=17, index=566), wb.Head(layer=3, index=1)]):
            wb.score(model, cases)

    "zero" removes them, "scale" multiplies them by `value`, and "set" holds them at `value`. "mean" holds them at their
    mean over `reference` (text or a list of cases; by default the starter corpus), "position mean" at their mean over
    its tokens at the same position, and "resample" gives each token their activations on a token drawn from it.
    """
    check_model(model)
    listed = check_units(model, units)
    return editing(model, Ablation(model, listed, mode, value, reference, seed).hooks(listed), positions)


class Ablation:
    """One way of ablating, ready for any subset of `units`. The reference is run once, here."""

    def __init__(
        self, model: Model, units: Sequence[Unit], mode: Mode, value: float | None, reference: Text | None, seed: int
    ) -> None:
        check_choice("mode", mode, MODES)
        if mode in ("scale", "set"):
            check_number(f"With mode={mode!r}, value", value)
        elif value is not None:
            raise WorkbenchError(f"mode={mode!r} takes no value. Use mode='scale' or mode='set'.")
        if reference is not None and mode not in ("mean", "position mean", "resample"):
            raise WorkbenchError(f"mode={mode!r} takes no reference. Use mode='mean' or mode='resample'.")
        self._mode, self._value, self._seed = mode, float(value or 0), check_seed(seed)
        self._indexes = by_site(units)
        self._donors: dict[str, Tensor] = {}  # [token, unit, ...]; a mean is one token, or one for each position
        names = list(self._indexes)
        if mode in ("mean", "position mean") and names:
            passages = _reference(model, reference)
            longest = max(len(passage.ids) for passage in passages) if mode == "position mean" else 0
            slots = [torch.arange(len(passage.ids)).clamp(max=longest or 1) for passage in passages]
            slots = [own if longest or len(own) > 1 else own + 1 for own in slots]  # a lone token counts for the mean
            means = slot_means(model, passages, slots, max(longest, 1) + 1, self._indexes)
            self._donors = {name: own if longest else own[-1:] for name, own in means.items()}
        elif mode == "resample" and names:
            parts: dict[str, list[list[Tensor]]] = {name: [] for name in names}
            passages = _reference(model, reference)
            random.Random(self._seed).shuffle(passages)
            passages = take((passage for passage in passages if len(passage.ids) > 1), _DONOR_TOKENS)
            if not passages:
                raise WorkbenchError("The reference is too short: a passage needs at least two tokens.")
            for name, *pair in self._read(model, passages):
                parts[name].append(pair)
            self._donors = {name: _filled(*map(torch.cat, zip(*own, strict=True))) for name, own in parts.items()}

    def _read(self, model: Model, passages: Sequence[Tokens]) -> Iterator[tuple[str, Tensor, Tensor]]:
        for name, tokens in token_activations(model, passages, list(self._indexes)):
            yield name, *running(model, name, tokens, self._indexes[name])

    def hooks(self, units: Sequence[Unit]) -> dict[str, Hook]:
        if self._donors:
            return {name: self._from_donors(name, indexes) for name, indexes in by_site(units).items()}
        scale, offset = (self._value, 0.0) if self._mode == "scale" else (0.0, self._value)
        return Edit.of(list(dict.fromkeys(units)), scale, offset).hooks()

    def _from_donors(self, name: str, indexes: list[int]) -> Hook:
        donors = self._donors[name][:, [self._indexes[name].index(index) for index in indexes]]

        def replace(value: Tensor, layout: TokenLayout) -> Tensor:
            changed = value.clone()
            # Donors are chosen by a hash of the text so far, since a random generator would depend on batching.
            draws = mix_bits(layout.hashes + self._seed % 2**62) % len(donors)
            draws = layout.positions.clamp(0, len(donors) - 1) if self._mode == "position mean" else draws
            changed[:, :, indexes] = donors[draws].to(value)
            return changed

        return replace


def _filled(tokens: Tensor, ran: Tensor) -> Tensor:
    """Where a neuron did not run, it takes in turn the values that it had where it did."""
    for column, own in enumerate(ran.T if not ran.all() else ()):
        if own.any():
            tokens[~own, column] = tokens[own, column][torch.arange(int((~own).sum())) % int(own.sum())]
    return tokens


def _reference(model: Model, reference: Any) -> list[Tokens]:
    if isinstance(reference, list | tuple) and reference and isinstance(reference[0], Case):
        return case_sequences(model, reference)
    return take(text_windows(model, read_text(reference), 256))
