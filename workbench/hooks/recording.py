"""What `model.record` collects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.hooks.layout import TokenLayout
from workbench.hooks.positions import Selection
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
        self._selection = selection
        self._grad = grad

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._pieces:
            raise KeyError(f"{name!r} was not recorded.{did_you_mean(str(name), self._pieces)}")
        return self._join(name, [piece.value for piece in self._recorded(name)])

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
            raise WorkbenchError("Record with grad=True, and pass one number computed from that call of the model.")
        values = [piece.value for name in self for piece in self._recorded(name)]
        slopes = torch.autograd.grad(metric, values, retain_graph=True, allow_unused=True)
        if all(slope is None for slope in slopes):
            raise WorkbenchError(
                "This number does not depend on the recorded activations. A recording holds only the model's latest "
                "call, so compute the number from that call."
            )
        filled = (torch.zeros_like(x) if slope is None else slope for x, slope in zip(values, slopes, strict=True))
        return {name: self._join(name, [next(filled) for _ in pieces]) for name, pieces in self._pieces.items()}

    def keep(self, name: str, value: Tensor, layout: TokenLayout) -> Tensor | None:
        """The hook that records at one site."""
        pieces = self._pieces[name]
        by_token = value.shape[:2] == layout.ids.shape
        chosen = None if self._selection.everything else self._selection.mask_for(name, value, layout)
        extends_the_call = layout.adds is not None and by_token and (not pieces or pieces[-1].by_token)
        if not extends_the_call:
            pieces.clear()

        if self._grad:
            if not torch.is_grad_enabled():
                raise WorkbenchError(
                    "grad=True needs a call of model.hf or wb.margins with gradients on, and generate, score and "
                    "torch.no_grad turn them off. For gradients of generated text, generate first, then run model.hf "
                    "on the whole sequence."
                )
            if not value.requires_grad:
                value = value.detach().requires_grad_()
            value.retain_grad()
            pieces.append(_Piece(value, layout, chosen, by_token))
            return value

        if chosen is not None:
            kept = value.detach()[chosen.to(value.device)]
        else:
            kept = value.detach().clone()
            if by_token and layout.from_runner:  # padding that the user never asked for
                kept[layout.positions < 0] = torch.nan
        pieces.append(_Piece(kept, layout, chosen, by_token))
        return None

    def _recorded(self, name: str) -> list[_Piece]:
        if not self._pieces[name]:
            raise WorkbenchError(f"Nothing is recorded at {name!r} yet. Run the model inside the block first.")
        return self._pieces[name]

    def _join(self, name: str, values: list[Tensor]) -> Tensor:
        """One tensor from a value for each of a site's pieces. A piece adds new rows, or steps to the latest rows."""
        pieces = self._pieces[name]
        if len(pieces) == 1 and pieces[0].chosen is None:
            return values[0]
        widest = max(value.shape[-1] for value in values)  # an attention pattern has more keys in a longer pass
        row_parts: list[list[Tensor]] = []
        row_positions: list[list[int]] = []
        ends = []
        for piece, value in zip(pieces, values, strict=True):
            layout = piece.layout
            chosen = torch.ones_like(layout.ids, dtype=torch.bool) if piece.chosen is None else piece.chosen
            if piece.chosen is None or self._grad:
                value = value[chosen.to(value.device)]
            if value.ndim > 2 and value.shape[-1] < widest:
                value = F.pad(value, (0, widest - value.shape[-1]))
            if layout.adds != "steps" or not row_parts:
                row_parts += [[] for _ in chosen]
                row_positions += [[] for _ in chosen]
                ends.append(layout.ends)
            first_row = len(row_parts) - len(chosen)
            for row, tokens in enumerate(value.split(chosen.sum(1).tolist())):
                row_parts[first_row + row].append(tokens)
                row_positions[first_row + row] += layout.positions[row][chosen[row]].tolist()
        rows = [torch.cat(parts) for parts in row_parts]
        if self._selection.numbers:
            targets = self._selection.targets(torch.cat(ends)).tolist()
            rows = list(map(_in_order, rows, row_positions, targets))
        return pad_sequence(rows, batch_first=True, padding_value=torch.nan)


def _in_order(tokens: Tensor, positions: list[int], wanted: list[int]) -> Tensor:
    """The tokens at the wanted positions, with NaN for those that the row lacks."""
    gap = tokens.new_full(tokens.shape[1:], torch.nan)
    return torch.stack([tokens[positions.index(position)] if position in positions else gap for position in wanted])
