"""What `model.record` collects."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.core.hooks import hooked, token_mask
from workbench.core.model import ModelBase
from workbench.core.positions import Positions, Selection, TokenLayout
from workbench.core.tensors import check_gradients
from workbench.support.errors import WorkbenchError, did_you_mean


@dataclass(frozen=True)
class _Piece:
    """One forward pass at one site."""

    value: Tensor  # the whole activation if `chosen` is None or gradients are wanted, else only the chosen tokens
    layout: TokenLayout
    chosen: Tensor | None
    by_token: bool  # a module's output need not be, and then passes cannot be joined


class Recording(Mapping[str, Tensor]):
    """Activations of the model's latest call, by site, as [batch, position, ...].

    The steps of a generation are joined along the position axis. Where rows hold different numbers of chosen tokens,
    NaN fills the gaps.
    """

    def __init__(self, names: Sequence[str], selection: Selection, grad: bool) -> None:
        self._pieces: dict[str, list[_Piece]] = {name: [] for name in names}
        self._selection, self._grad = selection, grad

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._pieces:
            raise KeyError(f"{name!r} was not recorded.{did_you_mean(str(name), self._pieces)}")
        return self._join(name, [piece.value for piece in self._fired(name)])

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __repr__(self) -> str:
        shapes = {name: tuple(self[name].shape) if pieces else None for name, pieces in self._pieces.items()}
        return f"Recording({shapes})"

    def gradients(self, metric: Tensor) -> dict[str, Tensor]:
        """The gradient of a scalar at each site, shaped like the recording. The weights' `.grad` is left alone."""
        if not self._grad or not metric.requires_grad or metric.numel() != 1:
            raise WorkbenchError("Record with grad=True, and pass one number computed from that call of model.hf.")
        values = [piece.value for name in self for piece in self._fired(name)]
        grads = iter(torch.autograd.grad(metric, values, retain_graph=True, materialize_grads=True))
        return {name: self._join(name, [next(grads) for _ in pieces]) for name, pieces in self._pieces.items()}

    def _fired(self, name: str) -> list[_Piece]:
        if not self._pieces[name]:
            raise WorkbenchError(f"Nothing is recorded at {name!r} yet. Run the model inside the block first.")
        return self._pieces[name]

    def _keep(self, name: str, value: Tensor, layout: TokenLayout) -> Tensor | None:
        by_token = value.shape[:2] == layout.ids.shape
        chosen = None if self._selection.everything else token_mask(name, value, layout, self._selection)
        if layout.adds is None or not (by_token and all(piece.by_token for piece in self._pieces[name][-1:])):
            self._pieces[name].clear()
        if not self._grad:
            kept = value.detach().clone() if chosen is None else value.detach()[chosen.to(value.device)]
            if chosen is None and by_token and layout.from_runner:  # padding that the user never asked for
                kept[layout.positions < 0] = torch.nan
            self._pieces[name].append(_Piece(kept, layout, chosen, by_token))
            return None
        if not torch.is_grad_enabled():
            raise WorkbenchError(
                "grad=True needs a call of model.hf with gradients on, and generate, score and torch.no_grad turn them "
                "off. For gradients of generated text, generate first, then run model.hf on the whole sequence."
            )
        value = value if value.requires_grad else value.detach().requires_grad_()
        value.retain_grad()
        self._pieces[name].append(_Piece(value, layout, chosen, by_token))
        return value

    def _join(self, name: str, values: list[Tensor]) -> Tensor:
        pieces = self._pieces[name]
        if len(pieces) == 1 and pieces[0].chosen is None:
            return values[0]
        rows: list[list[Tensor]] = []
        places: list[list[int]] = []
        lengths = []
        for piece, value in zip(pieces, values, strict=True):
            layout = piece.layout
            chosen = torch.ones_like(layout.ids, dtype=torch.bool) if piece.chosen is None else piece.chosen
            if piece.chosen is None or self._grad:
                value = value[chosen.to(value.device)]
            if layout.adds != "steps" or not rows:
                rows += [[] for _ in chosen]
                places += [[] for _ in chosen]
                lengths.append(layout.ends)
            for row, tokens in enumerate(value.split(chosen.sum(1).tolist())):
                rows[row - len(chosen)].append(tokens)
                places[row - len(chosen)] += layout.positions[row][chosen[row]].tolist()
        joined = [torch.cat(parts) for parts in rows]
        if self._selection.numbers:  # in the order asked for
            gap = values[0].new_full(joined[0].shape[1:], torch.nan)
            targets = self._selection.targets(torch.cat(lengths)).tolist()
            joined = [
                torch.stack([tokens[held.index(place)] if place in held else gap for place in wanted])
                for tokens, held, wanted in zip(joined, places, targets, strict=True)
            ]
        return pad_sequence(joined, batch_first=True, padding_value=torch.nan)


@contextmanager
def recording_at(model: ModelBase, names: Sequence[str], positions: Positions, grad: bool) -> Iterator[Recording]:
    if grad:
        check_gradients(model.hf)
        if model.hf.training and model.hf.is_gradient_checkpointing:
            raise WorkbenchError(
                "Gradient checkpointing runs each block again without its hooks, so gradients cannot be recorded. "
                "Call model.hf.eval() or model.hf.gradient_checkpointing_disable() first."
            )
    selection = Selection(positions)
    recording = Recording(names, selection, grad)
    with hooked(model, {name: partial(recording._keep, name) for name in names}, reads=True, allows_packing=False):
        yield recording
    selection.check_seen()
