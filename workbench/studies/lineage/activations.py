"""A model's activations on a text. They are stored on disk, so models run one at a time and each runs once."""

from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench import Model, WorkbenchError
from workbench.toolkit import Batch, Kind, Tokens, check_finite, check_space, hooked, runner, site_name, spans

Activation = Literal["gate", "up", "hidden", "stream"]
_SITE_KINDS: dict[Activation, str] = {
    "gate": Kind.UP[0],
    "up": Kind.UP[1],
    "hidden": Kind.NEURONS,
    "stream": Kind.RESID_PRE,
}

_PIECE = 800  # characters
_FEWEST_TOKENS = 64  # that two models must have in common
_BYTES = 2  # of a stored activation. It is a bfloat16, which numpy lacks and handles as an int16


def sample_pieces(passages: list[str], characters: int) -> list[str]:
    """Pieces from all over the text, of about that many characters in all."""
    pieces = []
    for passage in passages:
        pieces += [passage[start:end] for start, end in spans(passage, _PIECE)]
    count = max(round(len(pieces) * characters / sum(map(len, pieces))), 1)
    if count >= len(pieces):
        return pieces
    return [pieces[index * len(pieces) // count] for index in range(count)]


class _TokenisedPiece(NamedTuple):
    sequence: Tokens
    positions: list[int]  # of the tokens that are recorded
    first_row: int  # the place of the first of them in the files


class StoredActivations:
    """A file of [token, neuron or channel] activations for each layer and kind. Only a gated MLP has "up"."""

    def __init__(self, model: Model, pieces: list[str], folder: Path, gated: bool) -> None:
        self.folder = folder
        self.kinds = [kind for kind in _SITE_KINDS if gated or kind != "up"]
        self.token_ends: list[int] = []  # the character at which each recorded token ends, counted over all pieces
        tokenised = []
        for number, piece in enumerate(pieces):
            ids, position_by_end = _tokenise(model, piece)
            if position_by_end:
                positions = list(position_by_end.values())
                tokenised.append(_TokenisedPiece(Tokens(ids, len(ids)), positions, first_row=len(self.token_ends)))
                self.token_ends += [number * (_PIECE + 1) + end for end in position_by_end]
        _check_enough(len(self.token_ends))
        check_space(folder, _BYTES * len(self.token_ends) * model.n_layers * (3 * model.d_mlp + model.d_model))

        sequences = [piece.sequence for piece in tokenised]
        record = partial(self._record, model, tokenised)
        list(runner.run(model, sequences, record, share="none", label="Recording activations"))

    def _record(self, model: Model, pieces: list[_TokenisedPiece], batch: Batch) -> None:
        """Writes the rows of one batch of consecutive pieces. Each site goes to disk as the pass reaches it."""
        nodes = torch.cat([path[pieces[row].positions] for row, path in zip(batch.rows, batch.nodes, strict=True)])
        first_row = pieces[batch.rows[0]].first_row

        def write(path: Path, value: Tensor, layout: object) -> None:
            rows = check_finite(value.flatten(0, 1)[nodes]).to("cpu", torch.bfloat16)
            with path.open("ab") as file:
                file.truncate(_BYTES * first_row * rows.shape[1])  # drops the rows of a pass that ran out of memory
                file.write(rows.view(torch.int16).numpy().tobytes())

        hooks = {}
        for layer in range(model.n_layers):
            for kind in self.kinds:
                hooks[site_name(layer, _SITE_KINDS[kind])] = partial(write, self._path(layer, kind))
        with hooked(model, hooks, reads=True):
            runner.forward(model, batch)

    def _path(self, layer: int, kind: Activation) -> Path:
        return self.folder / f"{layer}-{kind}"

    def rows_shared_with(self, other: "StoredActivations") -> np.ndarray:
        """The rows of the tokens that end where one of `other`'s ends, in text order. Tokenizers may differ."""
        _, rows, _ = np.intersect1d(self.token_ends, other.token_ends, return_indices=True)
        _check_enough(len(rows))
        return rows

    def read(self, layer: int, kind: Activation, rows: np.ndarray) -> Tensor:
        """[neuron or channel, token] activations, each less its mean over those tokens."""
        stored = np.memmap(self._path(layer, kind), np.int16, "r").reshape(len(self.token_ends), -1)
        values = torch.from_numpy(stored[rows]).view(torch.bfloat16).float()
        values -= values[0].clone()  # so that a constant becomes exactly zero
        values -= values.mean(0)
        return values.T


def _tokenise(model: Model, piece: str) -> tuple[tuple[int, ...], dict[int, int]]:
    """A piece's tokens, and the position of each that is recorded, by the character at which it ends."""
    bos_ids = model.encoder.bos_ids
    text_ids, offsets = model.encoder.with_offsets(piece)
    ids = (bos_ids + text_ids)[: model.encoder.context]
    position_by_end = {}
    for position in range(len(bos_ids) + 1, len(ids)):  # not the first token, whose activations dwarf all others
        _, end = offsets[position - len(bos_ids)]
        position_by_end[end] = position  # if tokens split a character, the last one stays
    return ids, position_by_end


def _check_enough(count: int) -> None:
    if count < _FEWEST_TOKENS:
        raise WorkbenchError(
            f"The text gives {count} tokens on which to compare activations, and at least {_FEWEST_TOKENS} are "
            "needed. Give a longer one, or leave it out."
        )
