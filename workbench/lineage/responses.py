"""What a model's neurons do on a text. It waits on disk, so models run one at a time and each runs once."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from workbench.core import runner
from workbench.core.bulk import spans
from workbench.core.metrics import check_finite
from workbench.core.model import Model
from workbench.core.storage import check_space
from workbench.core.tokens import Tokens
from workbench.errors import WorkbenchError

Kind = Literal["gate", "up", "hidden", "stream"]

_PIECE = 800  # characters
_FEWEST = 64  # tokens that two models must have in common


def pieces_of(passages: list[str], characters: int) -> list[str]:
    """Pieces from all over the text, of about that many characters in all."""
    every = [passage[start:end] for passage in passages for start, end in spans(passage, _PIECE)]
    count = max(round(len(every) * characters / sum(map(len, every))), 1)
    return every if count >= len(every) else [every[index * len(every) // count] for index in range(count)]


class Responses:
    def __init__(self, model: Model, pieces: list[str], folder: Path) -> None:
        self.folder, self.gated = folder, model.anatomy.layout.gated
        windows, reads, places = [], [], []
        for number, piece in enumerate(pieces):
            lead, (ids, offsets) = model.encoder.lead, model.encoder.with_offsets(piece)
            ids = (lead + ids)[: model.encoder.context]
            # The first token's activations dwarf all others. Of tokens that share a character, the last has seen it.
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
        nodes, width = torch.empty(0), model.d_mlp

        def keeper(layer: int, kind: Kind, pick: Callable[[Any, Any], Tensor]) -> Callable[..., None]:
            def keep(module: Any, args: Any, output: Any = None) -> None:
                values = check_finite(pick(args, output).flatten(0, -2)[nodes])
                with self._path(layer, kind).open("ab") as file:
                    file.write(values.to("cpu", torch.bfloat16).view(torch.int16).numpy().tobytes())

            return keep

        with ExitStack() as stack:
            for layer, block in enumerate(model.anatomy.blocks):
                _, _, ups, (down,) = model.anatomy.linears(layer)
                stack.enter_context(block.register_forward_pre_hook(keeper(layer, "stream", lambda x, y: x[0])))
                stack.enter_context(down.register_forward_pre_hook(keeper(layer, "hidden", lambda x, y: x[0])))
                stack.enter_context(ups[0].register_forward_hook(keeper(layer, "gate", lambda x, y: y[..., :width])))
                if self.gated:
                    stack.enter_context(
                        ups[-1].register_forward_hook(keeper(layer, "up", lambda x, y: y[..., -width:]))
                    )
            for batch in runner.batches(model, windows, share="none", label="Recording activations"):
                nodes = torch.cat([path[reads[row]] for row, path in zip(batch.rows, batch.nodes, strict=True)])
                runner.forward(model, batch)

    def _path(self, layer: int, kind: Kind) -> Path:
        return self.folder / f"{layer}-{kind}"

    def shared(self, other: "Responses") -> np.ndarray:
        """The recorded tokens that end where one of the other's ends, in the text's order. Tokenizers may differ."""
        _, own, _ = np.intersect1d(self.places, other.places, return_indices=True)
        _check_enough(len(own))
        return own

    def read(self, layer: int, kind: Kind, tokens: np.ndarray) -> Tensor:
        """[neuron or channel, token], each less its mean."""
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
