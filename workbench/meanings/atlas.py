"""An atlas: what each neuron did on a corpus."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from pydantic import ConfigDict, Field, with_config
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from workbench.causal.units import Neuron
from workbench.core.characters import PARTIAL, whole_characters
from workbench.loading.model import Model
from workbench.loading.weights import fingerprint, iter_weights
from workbench.meanings.statistics import BEFORE, QUANTILES
from workbench.support.errors import WorkbenchError
from workbench.support.formats import Format, Schema
from workbench.support.results import Result
from workbench.support.storage import PathLike, as_path, atomic_write

SIGNS = (1, -1)
_TENSORS, _HEADER = "atlas.safetensors", "atlas.json"


@dataclass(frozen=True)
class Exemplar:
    """A few tokens around one of a neuron's peaks. The activation of a window's first token is NaN."""

    tokens: list[str]
    activations: list[float]
    peak_index: int  # the index in `tokens` of the peak

    def __str__(self) -> str:
        marked = [f"«{token}»" if place == self.peak_index else token for place, token in enumerate(self.tokens)]
        return f"{self.activations[self.peak_index]:+8.2f}  {json.dumps(''.join(marked), ensure_ascii=False)}"


@dataclass(frozen=True)
class Side:
    """What a neuron does on one side of zero: its positive or its negative activations."""

    sign: int
    peak: float  # the most extreme activation, with its sign
    rate: float  # the fraction of tokens on which the activation reaches a quarter of the peak
    exemplars: list[Exemplar]  # the largest first, each from another window


@dataclass(frozen=True, repr=False)
class Profile(Result):
    """What `atlas[neuron]` gives."""

    neuron: Neuron
    mean: float
    std: float
    quantiles: dict[float, float]
    positive: Side
    negative: Side

    def side(self, sign: int) -> Side:
        return self.positive if sign > 0 else self.negative

    def to_frame(self) -> pd.DataFrame:
        rows = [
            (each.activations[each.peak_index], each.tokens[each.peak_index], "".join(each.tokens))
            for each in (*self.positive.exemplars, *self.negative.exemplars)
        ]
        return pd.DataFrame(rows, columns=["activation", "token", "context"])

    def __repr__(self) -> str:
        lines = [f"{self.neuron}: mean {self.mean:+.3f}, standard deviation {self.std:.3f}"]
        for name, side in (("Positive", self.positive), ("Negative", self.negative)):
            lines += [f"{name}: fires on {side.rate:.2%} of tokens", *map(str, side.exemplars[:5])]
        return "\n".join(lines)


@with_config(ConfigDict(strict=False))  # so that it can be read from the header's JSON
@dataclass(frozen=True)
class Source:
    """The model and the text that an atlas was made from."""

    model: str
    revision: str | None
    fingerprint: str
    text: str  # a hash
    tokens: int
    window: int


def signs_key(model: Model) -> str:
    digest = hashlib.sha256()
    for _, _, weight in iter_weights(model):
        digest.update(np.packbits(weight.signbit().cpu().numpy()).tobytes())
    return digest.hexdigest()


class _Header(Schema):
    source: Source
    pieces: dict[Annotated[int, Field(strict=False)], str]  # JSON's keys are text
    sha256: str
    partial_bytes: dict[Annotated[int, Field(strict=False)], list[Annotated[int, Field(ge=0, le=255)]]] = Field({})
    signs: str | None = None
    float16: bool = False


FORMAT = Format(
    "workbench.atlas", 1, _Header, "an atlas", "Give a whole folder that Atlas.save wrote, or make it again."
)


def weights_key(model: Model) -> str:
    """A fingerprint of the weights rounded to bfloat16, so that one atlas serves a checkpoint in float32 too."""
    return fingerprint(model, torch.bfloat16)


@dataclass(frozen=True, eq=False, repr=False)
class Atlas(Result):
    """`wb.atlas` makes one. `atlas[neuron]` is a `Profile`, and `atlas.to_frame()` has a row for each neuron."""

    source: Source
    tensors: dict[str, Tensor] = field(compare=False)  # see docs/atlas.md
    pieces: dict[int, str] = field(compare=False)  # the text of each token id in an exemplar
    partial_bytes: dict[int, list[int]] = field(compare=False)  # of those tokens that hold part of a character
    signs: str | None = field(compare=False)  # a hash of the weights' signs, which rounding to float16 keeps
    float16: bool = field(compare=False)  # whether the model was in float16

    def __len__(self) -> int:
        return len(self.tensors["neurons"])

    def __iter__(self) -> Iterator[Neuron]:
        return map(self.neuron, range(len(self)))

    def __contains__(self, neuron: object) -> bool:
        return isinstance(neuron, Neuron) and (neuron.layer, neuron.index) in self._rows

    def __getitem__(self, neuron: Neuron) -> Profile:
        row = self.row(neuron)
        own: dict[str, Any] = {name: value[row].tolist() for name, value in self.tensors.items()}
        sides = []
        for sign, peaks, rate, ids, values in zip(
            SIGNS, own["peaks"], own["rates"], own["ids"], own["activations"], strict=True
        ):
            exemplars = [self._exemplar(*each) for peak, *each in zip(peaks, ids, values, strict=True) if peak > 0]
            sides.append(Side(sign, sign * peaks[0], rate, exemplars))
        quantiles = dict(zip(QUANTILES, own["quantiles"], strict=True))
        return Profile(neuron, own["mean"], own["std"], quantiles, *sides)

    def row(self, neuron: Neuron) -> int:
        if neuron not in self:
            raise WorkbenchError(
                f"{neuron!r} is not among the {len(self):,} neurons of this atlas. Give a wb.Neuron that is, "
                "or make an atlas that has it."
            )
        return self._rows[neuron.layer, neuron.index]

    def neuron(self, row: int) -> Neuron:
        return Neuron(*self.tensors["neurons"][row].tolist())

    @cached_property
    def _rows(self) -> dict[tuple[int, int], int]:
        return {(layer, index): row for row, (layer, index) in enumerate(self.tensors["neurons"].tolist())}

    def _exemplar(self, ids: list[int], values: list[float]) -> Exemplar:
        real = [place for place, token in enumerate(ids) if token >= 0]
        tokens = whole_characters(self._bytes(ids[place]) for place in real)
        return Exemplar(tokens, [values[place] for place in real], BEFORE - real[0])

    def _bytes(self, token: int) -> bytes:
        known = self.partial_bytes.get(token)
        return bytes(known) if known else self.pieces[token].replace(PARTIAL, "").encode()

    def check(self, model: Model) -> None:
        rounded = self.float16 or model.hf.dtype == torch.float16
        if weights_key(model) != self.source.fingerprint and not (rounded and signs_key(model) == self.signs):
            at = f" at revision {self.source.revision}" if self.source.revision else ""
            raise WorkbenchError(
                f"This atlas was made from {self.source.model}{at}, and {model.name} has other weights. "
                "Load that model, or make an atlas of this one with wb.atlas."
            )
        if model.encoder.token_texts(self.pieces) != list(self.pieces.values()):
            raise WorkbenchError("This atlas was made with another tokenizer. Load that one, or make the atlas again.")

    def save(self, folder: PathLike) -> Path:
        """Write the atlas as safetensors and JSON, into a new or empty folder."""
        with atomic_write(folder, folder=True) as draft:
            draft.mkdir()
            save_file(self.tensors, draft / _TENSORS)
            header = FORMAT.header | {"source": asdict(self.source), "pieces": self.pieces}
            header |= {"partial_bytes": self.partial_bytes, "signs": self.signs, "float16": self.float16}
            header["sha256"] = _digest(draft / _TENSORS)
            (draft / _HEADER).write_text(json.dumps(header), encoding="utf-8")
        return as_path(folder)

    @classmethod
    def load(cls, folder: PathLike) -> "Atlas":
        """Read what `save` wrote. It needs no model."""
        path = as_path(folder)
        header = FORMAT.read_in(path, _HEADER)
        try:
            if _digest(path / _TENSORS) != header.sha256:
                raise ValueError(f"{_TENSORS} is not the file that {_HEADER} describes")
            tensors = load_file(path / _TENSORS)
            if not set(token_ids(tensors)) <= set(header.pieces):
                raise ValueError(f"{_HEADER} is incomplete")
        except (OSError, KeyError, ValueError, SafetensorError) as error:
            raise FORMAT.damaged(path, error) from error
        return cls(header.source, tensors, header.pieces, header.partial_bytes, header.signs, header.float16)

    def to_frame(self) -> pd.DataFrame:
        found = {name: self.tensors[name].numpy() for name in ("neurons", "mean", "std", "quantiles", "rates", "peaks")}
        columns: dict[str, Any] = dict(zip(("layer", "index"), found["neurons"].T, strict=True))
        columns |= {"mean": found["mean"], "std": found["std"]}
        for side, name in enumerate(("positive", "negative")):
            columns[f"{name}_peak"] = SIGNS[side] * found["peaks"][:, side, 0]
            columns[f"{name}_rate"] = found["rates"][:, side]
        return pd.DataFrame(
            columns | dict(zip((f"q{level}" for level in QUANTILES), found["quantiles"].T, strict=True))
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"neurons": len(self)}

    def __repr__(self) -> str:
        return f"Atlas of {len(self):,} neurons of {self.source.model}, from {self.source.tokens:,} tokens"


def token_ids(tensors: dict[str, Tensor]) -> list[int]:
    """The distinct tokens of all exemplars."""
    ids = tensors["ids"].numpy()
    used = np.zeros(int(ids.max()) + 2, dtype=bool)  # padding has id -1, so it lands in the extra last entry
    for part in np.array_split(ids, 64):
        used[part] = True
    return np.flatnonzero(used[:-1]).tolist()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
