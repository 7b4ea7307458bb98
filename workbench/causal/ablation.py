"""Replacing the activations of chosen neurons and heads."""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import Tensor

from workbench.causal.activations import moments, token_activations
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

Mode = Literal["zero", "mean", "resample", "scale", "set"]
MODES = ("zero", "mean", "resample", "scale", "set")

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
    """Change neurons or heads in a `with` block. This affects `wb` functions, `model.hf(...)` and generation alike.

        with wb.ablate(model, [wb.Neuron(layer=17, index=566), wb.Head(layer=3, index=1)]):
            wb.score(model, cases)

    "zero" removes them, "scale" multiplies them by `value`, and "set" holds them at `value`. "mean" holds them at their
    mean over `reference` (text or a list of cases; by default the starter corpus), and "resample" gives each token
    their activations on a token drawn from it.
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
        if reference is not None and mode not in ("mean", "resample"):
            raise WorkbenchError(f"mode={mode!r} takes no reference. Use mode='mean' or mode='resample'.")
        self._mode, self._value, self._seed = mode, float(value or 0), check_seed(seed)
        self._indexes = by_site(units)
        self._donors: dict[str, Tensor] = {}  # [token, unit, ...]; the mean is a single token
        names = list(self._indexes)
        if mode == "mean" and names:
            means = moments(model, _reference(model, reference), names)
            self._donors = {name: mean[self._indexes[name]][None] for name, mean in means.items()}
        elif mode == "resample" and names:
            parts: dict[str, list[Tensor]] = {name: [] for name in names}
            passages = _reference(model, reference)
            random.Random(self._seed).shuffle(passages)
            passages = take((passage for passage in passages if len(passage.ids) > 1), _DONOR_TOKENS)
            if not passages:
                raise WorkbenchError("The reference is too short: a passage needs at least two tokens.")
            for name, tokens in token_activations(model, passages, names):
                parts[name].append(tokens[:, self._indexes[name]].cpu())
            self._donors = {name: torch.cat(tokens) for name, tokens in parts.items()}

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
            changed[:, :, indexes] = donors[draws].to(value)
            return changed

        return replace


def _reference(model: Model, reference: Any) -> list[Tokens]:
    if isinstance(reference, list | tuple) and reference and isinstance(reference[0], Case):
        return case_sequences(model, reference)
    return take(text_windows(model, read_text(reference), 256))
