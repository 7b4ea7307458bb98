"""Replacing the activations of chosen units."""

import random
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import Tensor

from workbench.cases.case import Case
from workbench.cases.text import Text, read_text
from workbench.causal.activations import slot_means, token_activations, where_run
from workbench.causal.edits import Edit
from workbench.causal.units import Unit, Units, by_site, check_units
from workbench.hooks.hooks import Hook
from workbench.hooks.layout import TokenLayout, mix_bits
from workbench.hooks.positions import Positions
from workbench.measure.margins import case_sequences
from workbench.measure.windows import take, text_windows
from workbench.model.hooking import editing
from workbench.model.model import Model, check_model
from workbench.running.packing import Tokens
from workbench.support.errors import WorkbenchError, check_choice, check_number, check_seed

Mode = Literal["zero", "mean", "position mean", "resample", "scale", "set"]
MODES = ("zero", "mean", "position mean", "resample", "scale", "set")
_MODES_WITH_VALUE = ("scale", "set")
_MODES_WITH_REFERENCE = ("mean", "position mean", "resample")

_WINDOW = 256  # tokens of the reference text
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
    """Return a `with` block inside which some units are changed. This affects `wb` functions, `model.hf(...)` and
    generation alike.

        with wb.ablate(model, [wb.Neuron(layer=17, index=566), wb.Head(layer=3, index=1)]):
            wb.score(model, cases)

    "zero" removes them, "scale" multiplies them by `value`, and "set" holds them at `value`. "mean" holds them at their
    mean over `reference` (text or a list of cases; by default the starter corpus), "position mean" at their mean over
    its tokens at the same position, and "resample" gives each token their activations on a token drawn from it.

    `positions` is "all", "prompt", "generated", token numbers, or text from the prompt, such as "cabinet", which
    chooses the tokens that overlap it.

    The reference is read once, at the call, and the block can be entered again. A resampled value depends only on
    `seed` and the input so far, not on batching.
    """
    check_model(model)
    units = check_units(model, units)
    ablation = Ablation(model, units, mode=mode, value=value, reference=reference, seed=seed)
    return editing(model, ablation.hooks(units), positions)


class Ablation:
    """One way of ablating, ready for any subset of `units`. The reference is run once, here."""

    def __init__(
        self, model: Model, units: Sequence[Unit], mode: Mode, value: float | None, reference: Text | None, seed: int
    ) -> None:
        _check_mode(mode, value, reference)
        self._mode = mode
        self._value = float(value or 0)
        self._seed = check_seed(seed)
        self._indexes = by_site(units)
        # By site, the [donor, unit, ...] activations to put in. A donor is a token, a position's mean, or the one mean.
        self._donors: dict[str, Tensor] = {}
        if mode in _MODES_WITH_REFERENCE and units:
            passages = _read_reference(model, reference)
            if mode == "mean":
                self._donors = _means(model, passages, self._indexes)
            elif mode == "position mean":
                self._donors = _position_means(model, passages, self._indexes)
            else:
                self._donors = _sampled_tokens(model, passages, self._indexes, self._seed)

    def hooks(self, units: Sequence[Unit]) -> dict[str, Hook]:
        """By site, the hooks that ablate some of the units."""
        if self._donors:
            return {site: self._donor_hook(site, indexes) for site, indexes in by_site(units).items()}
        distinct = list(dict.fromkeys(units))
        if self._mode == "scale":
            return Edit.of(distinct, scale=self._value).hooks()
        return Edit.of(distinct, scale=0.0, offset=self._value).hooks()

    def _donor_hook(self, site: str, indexes: list[int]) -> Hook:
        columns = [self._indexes[site].index(index) for index in indexes]
        donors = self._donors[site][:, columns]

        def replace(value: Tensor, layout: TokenLayout) -> Tensor:
            if self._mode == "position mean":
                chosen = layout.positions.clamp(0, len(donors) - 1)
            else:  # by a hash of the text so far, since a random generator would depend on batching
                chosen = mix_bits(layout.hashes + self._seed % 2**62) % len(donors)
            changed = value.clone()
            changed[:, :, indexes] = donors[chosen].to(value)
            return changed

        return replace


def _check_mode(mode: Mode, value: float | None, reference: Text | None) -> None:
    check_choice("mode", mode, MODES)
    if mode in _MODES_WITH_VALUE:
        check_number(f"With mode={mode!r}, value", value)
    elif value is not None:
        raise WorkbenchError(f"mode={mode!r} takes no value. Use mode='scale' or mode='set'.")
    if reference is not None and mode not in _MODES_WITH_REFERENCE:
        raise WorkbenchError(f"mode={mode!r} takes no reference. Use mode='mean' or mode='resample'.")


def _read_reference(model: Model, reference: Any) -> list[Tokens]:
    if isinstance(reference, list | tuple) and reference and isinstance(reference[0], Case):
        return case_sequences(model, reference)
    return list(text_windows(model, read_text(reference), _WINDOW))


def _means(model: Model, passages: list[Tokens], indexes: Mapping[str, list[int]]) -> dict[str, Tensor]:
    """[1, unit, ...]: the mean over tokens. A passage's first token, which is unlike others, counts only if alone."""
    slots = []
    for passage in passages:
        is_counted = torch.ones(len(passage.ids), dtype=torch.long)
        if len(passage.ids) > 1:
            is_counted[0] = 0
        slots.append(is_counted)
    return {site: means[1:] for site, means in slot_means(model, passages, slots, 2, indexes).items()}


def _position_means(model: Model, passages: list[Tokens], indexes: Mapping[str, list[int]]) -> dict[str, Tensor]:
    """[position, unit, ...]. One more entry, for positions past the longest passage, has the overall mean."""
    positions = [torch.arange(len(passage.ids)) for passage in passages]
    return slot_means(model, passages, positions, max(map(len, positions)) + 1, indexes)


def _sampled_tokens(
    model: Model, passages: list[Tokens], indexes: Mapping[str, list[int]], seed: int
) -> dict[str, Tensor]:
    """[token, unit, ...]: the activations on some passages, chosen at random."""
    random.Random(seed).shuffle(passages)
    passages = take((passage for passage in passages if len(passage.ids) > 1), _DONOR_TOKENS)
    if not passages:
        raise WorkbenchError("The reference is too short: a passage needs at least two tokens.")
    values: dict[str, list[Tensor]] = {site: [] for site in indexes}
    has_run: dict[str, list[Tensor]] = {site: [] for site in indexes}
    for site, tokens in token_activations(model, passages, list(indexes)):
        values[site].append(tokens[:, indexes[site]].cpu())
        has_run[site].append(where_run(model, site, tokens, indexes[site]))
    return {site: _fill_gaps(torch.cat(values[site]), torch.cat(has_run[site])) for site in indexes}


def _fill_gaps(values: Tensor, has_run: Tensor) -> Tensor:
    """Where an expert's neuron did not run, it takes in turn the values that it had where it did. [token, unit]."""
    if has_run.all():
        return values
    for unit, ran in enumerate(has_run.T):
        real_values = values[ran, unit]
        if len(real_values):
            n_gaps = len(ran) - len(real_values)
            values[~ran, unit] = real_values[torch.arange(n_gaps) % len(real_values)]
    return values
