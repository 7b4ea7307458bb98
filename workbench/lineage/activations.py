"""A model's activations on a text. They are stored on disk, so models run one at a time and each runs once."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from workbench.core import runner, sites
from workbench.core.hooks import hooked
from workbench.core.positions import TokenLayout
from workbench.core.structure import NEURONS, RESID_PRE
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.measure.windows import spans
from workbench.support.errors import WorkbenchError
from workbench.support.storage import check_space

Kind = Literal["gate", "up", "hidden", "stream"]
_SITES: dict[Kind, str] = {
    "gate": sites.UP[0],
    "up": sites.UP[1],
    "hidden": NEURONS,
    "stream": RESID_PRE,
}

_PIECE = 800  # characters
_FEWEST = 64  # tokens that two models must have in common


def sample_pieces(passages: list[str], characters: int) -> list[str]:
    """Pieces from all over the text, of about that many characters in all."""
    every = [passage[start:end] for passage in passages for start, end in spans(passage, _PIECE)]
    count = max(round(len(every) * characters / sum(map(len, every))), 1)
    return every if count >= len(every) else [every[index * len(every) // count] for index in range(count)]


class StoredActivations:
    def __init__(self, model: Model, pieces: list[str], folder: Path) -> None:
        self.folder, self.gated = folder, model.anatomy.spec.gated
        windows, reads, places = [], [], []
        for number, piece in enumerate(pieces):
            lead, (ids, offsets) = model.encoder.bos_ids, model.encoder.with_offsets(piece)
            ids = (lead + ids)[: model.encoder.context]
            # Skip the first token, whose activations dwarf all others. If tokens split a character, keep the last one.
            last = {end: at for at, (_, end) in enumerate(offsets, len(lead)) if len(lead) < at < len(ids)}
            if last:
                windows.append(Tokens(ids, len(ids)))
                reads.append(list(last.values()))
                places += [number * (_PIECE + 1) + end for end in last]
        self.places = np.array(places)  # where in the text each recorded token ends
        _check_enough(len(places))
        check_space(folder, 2 * len(places) * model.n_layers * (3 * model.d_mlp + model.d_model))
        self._record(model, windows, reads)

    def _record(self, model: Model, windows: list[Tokens], reads: list[list[int]]) -> None:
        def keep(layer: int, kind: Kind, value: Tensor, layout: TokenLayout) -> None:
            values = check_finite(value.flatten(0, 1)[nodes])
            with self._path(layer, kind).open("ab") as file:
                file.write(values.to("cpu", torch.bfloat16).view(torch.int16).numpy().tobytes())

        kinds = [kind for kind in _SITES if self.gated or kind != "up"]
        places = product(range(model.n_layers), kinds)
        hooks = {sites.site_name(layer, _SITES[kind]): partial(keep, layer, kind) for layer, kind in places}
        with hooked(model, hooks, reads=True):
            for batch in runner.batches(model, windows, share="none", label="Recording activations"):
                nodes = torch.cat([path[reads[row]] for row, path in zip(batch.rows, batch.nodes, strict=True)])
                runner.forward(model, batch)

    def _path(self, layer: int, kind: Kind) -> Path:
        return self.folder / f"{layer}-{kind}"

    def shared(self, other: "StoredActivations") -> np.ndarray:
        """The indexes of the tokens that end where one of `other`'s ends, in text order. Tokenizers may differ."""
        _, own, _ = np.intersect1d(self.places, other.places, return_indices=True)
        _check_enough(len(own))
        return own

    def read(self, layer: int, kind: Kind, tokens: np.ndarray) -> Tensor:
        """[neuron or channel, token] activations, with each row's mean subtracted."""
        stored = np.memmap(self._path(layer, kind), np.int16, "r").reshape(len(self.places), -1)
        values = torch.from_numpy(stored[tokens]).view(torch.bfloat16).float()
        values -= values[0].clone()  # so that a constant becomes exactly zero
        return values.sub_(values.mean(0)).T


def _check_enough(count: int) -> None:
    if count < _FEWEST:
        raise WorkbenchError(
            f"The text gives {count} tokens on which to compare activations, and at least {_FEWEST} are needed. "
            "Give a longer one, or leave it out."
        )
