"""An atlas, which holds what each neuron did on a corpus, and the folder in which it is stored."""

import hashlib
import json
from collections.abc import Iterable, Iterator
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

from workbench import Model, Neuron, WorkbenchError
from workbench.studies.meanings.profiles import Exemplar, Profile, Side
from workbench.studies.meanings.statistics import BEFORE, QUANTILES, SIGNS
from workbench.toolkit import (
    Format,
    PathLike,
    Result,
    Schema,
    as_path,
    atomic_write,
    fingerprint,
    hash_tensors,
    iter_weights,
    whole_characters,
)

_TENSORS, _HEADER = "atlas.safetensors", "atlas.json"
_UNDECODED = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer gives for a part of a character

_TokenId = Annotated[int, Field(strict=False)]  # as a key in JSON, it is text
_Byte = Annotated[int, Field(ge=0, le=255)]


@with_config(ConfigDict(strict=False))  # so that it can be read from the header's JSON
@dataclass(frozen=True)
class AtlasSource:
    """The model and the text that an atlas was made from."""

    model: str
    revision: str | None
    fingerprint: str
    text: str  # a hash
    tokens: int
    window: int


class _AtlasHeader(Schema):
    source: AtlasSource
    pieces: dict[_TokenId, str]
    sha256: str
    partial_bytes: dict[_TokenId, list[_Byte]] = Field({})
    signs: str | None = None
    float16: bool = False


FORMAT = Format(
    "workbench.atlas", 1, _AtlasHeader, "an atlas", "Give a whole folder that Atlas.save wrote, or make it again."
)


@dataclass(frozen=True, eq=False, repr=False)
class Atlas(Result):
    """Each neuron's statistics and exemplars on a corpus, from `wb.atlas`. It works with `len` and `in`.
    `atlas[neuron]` has `.mean`, `.std` and `.quantiles`, and its `.positive` and `.negative` have `.peak`, `.rate` and
    `.exemplars`. An exemplar has `.tokens`, `.activations` and `.peak_index`.

    Attributes:
        save: Writes it into a new or empty folder.
        load: Reads such a folder, with no need of the model.
    """

    source: AtlasSource
    tensors: dict[str, Tensor] = field(compare=False)  # see docs/explaining.md
    pieces: dict[int, str] = field(compare=False)  # the text of each token id in an exemplar
    partial_bytes: dict[int, list[int]] = field(compare=False)  # of those tokens that hold part of a character
    signs: str | None = field(compare=False)  # a hash of the weights' signs, which rounding to float16 keeps
    float16: bool = field(compare=False)  # whether the model was in float16

    def __len__(self) -> int:
        return len(self.tensors["neurons"])

    def __iter__(self) -> Iterator[Neuron]:
        for layer, index in self.tensors["neurons"].tolist():
            yield Neuron(layer, index)

    def __contains__(self, neuron: object) -> bool:
        return isinstance(neuron, Neuron) and (neuron.layer, neuron.index) in self._rows

    def __getitem__(self, neuron: Neuron) -> Profile:
        row = self.row(neuron)
        return Profile(
            neuron=neuron,
            mean=float(self.tensors["mean"][row]),
            std=float(self.tensors["std"][row]),
            quantiles=dict(zip(QUANTILES, self.tensors["quantiles"][row].tolist(), strict=True)),
            positive=self._side(row, 1),
            negative=self._side(row, -1),
        )

    def row(self, neuron: Neuron) -> int:
        """The neuron's row in the tensors."""
        if neuron not in self:
            raise WorkbenchError(
                f"{neuron!r} is not among the {len(self):,} neurons of this atlas. Give a wb.Neuron that is, "
                "or make an atlas that has it."
            )
        return self._rows[neuron.layer, neuron.index]

    def neuron(self, row: int) -> Neuron:
        """The neuron of a row."""
        layer, index = self.tensors["neurons"][row].tolist()
        return Neuron(layer, index)

    @cached_property
    def _rows(self) -> dict[tuple[int, int], int]:
        return {(layer, index): row for row, (layer, index) in enumerate(self.tensors["neurons"].tolist())}

    def _side(self, row: int, sign: int) -> Side:
        place = row, SIGNS.index(sign)
        peaks = self.tensors["peaks"][place].tolist()
        ids = self.tensors["ids"][place].tolist()
        activations = self.tensors["activations"][place].tolist()
        exemplars = [self._exemplar(ids[slot], activations[slot]) for slot, peak in enumerate(peaks) if peak > 0]
        return Side(sign=sign, peak=sign * peaks[0], rate=float(self.tensors["rates"][place]), exemplars=exemplars)

    def _exemplar(self, ids: list[int], activations: list[float]) -> Exemplar:
        in_window = [place for place, token in enumerate(ids) if token >= 0]
        return Exemplar(
            tokens=whole_characters(self._token_bytes(ids[place]) for place in in_window),
            activations=[activations[place] for place in in_window],
            peak_index=BEFORE - in_window[0],
        )

    def _token_bytes(self, token: int) -> bytes:
        if self.partial_bytes.get(token):
            return bytes(self.partial_bytes[token])
        return self.pieces[token].replace(_UNDECODED, "").encode()

    def check(self, model: Model) -> None:
        """Fails unless the atlas was made from this model's weights and tokenizer."""
        if not self._has_weights_of(model):
            revision = f" at revision {self.source.revision}" if self.source.revision else ""
            raise WorkbenchError(
                f"This atlas was made from {self.source.model}{revision}, and {model.name} has other weights. "
                "Load that model, or make an atlas of this one with wb.atlas."
            )
        if model.encoder.token_texts(self.pieces) != list(self.pieces.values()):
            raise WorkbenchError("This atlas was made with another tokenizer. Load that one, or make the atlas again.")

    def _has_weights_of(self, model: Model) -> bool:
        if hash_weights(model) == self.source.fingerprint:
            return True
        either_is_float16 = self.float16 or model.hf.dtype == torch.float16
        return either_is_float16 and _hash_signs(model) == self.signs

    def save(self, folder: PathLike) -> Path:
        """Writes the atlas as safetensors and JSON into a new or empty folder, and returns its path."""
        with atomic_write(folder, folder=True) as draft:
            draft.mkdir()
            save_file(self.tensors, draft / _TENSORS)
            header = FORMAT.header | {
                "source": asdict(self.source),
                "pieces": self.pieces,
                "partial_bytes": self.partial_bytes,
                "signs": self.signs,
                "float16": self.float16,
                "sha256": _hash_file(draft / _TENSORS),
            }
            (draft / _HEADER).write_text(json.dumps(header), encoding="utf-8")
        return as_path(folder)

    @classmethod
    def load(cls, folder: PathLike) -> "Atlas":
        """Returns the atlas that `save` wrote into a folder. It needs no model."""
        path = as_path(folder)
        header = FORMAT.read_in(path, _HEADER)
        try:
            if _hash_file(path / _TENSORS) != header.sha256:
                raise ValueError(f"{_TENSORS} is not the file that {_HEADER} describes")
            tensors = load_file(path / _TENSORS)
            if not set(_distinct_tokens(tensors["ids"])) <= set(header.pieces):
                raise ValueError(f"{_HEADER} is incomplete")
        except (OSError, KeyError, ValueError, SafetensorError) as error:
            raise FORMAT.damaged(path, error) from error
        return cls(
            source=header.source,
            tensors=tensors,
            pieces=header.pieces,
            partial_bytes=header.partial_bytes,
            signs=header.signs,
            float16=header.float16,
        )

    def to_frame(self) -> pd.DataFrame:
        layers, indexes = self.tensors["neurons"].unbind(1)
        columns = {"layer": layers, "index": indexes, "mean": self.tensors["mean"], "std": self.tensors["std"]}
        for side, name in enumerate(("positive", "negative")):
            columns[f"{name}_peak"] = SIGNS[side] * self.tensors["peaks"][:, side, 0]
            columns[f"{name}_rate"] = self.tensors["rates"][:, side]
        for place, level in enumerate(QUANTILES):
            columns[f"q{level}"] = self.tensors["quantiles"][:, place]
        return pd.DataFrame({name: column.numpy() for name, column in columns.items()})

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"neurons": len(self)}

    def __repr__(self) -> str:
        return f"Atlas of {len(self):,} neurons of {self.source.model}, from {self.source.tokens:,} tokens"


def assemble_atlas(model: Model, source: AtlasSource, tensors: dict[str, Tensor]) -> Atlas:
    """The atlas of these tensors, with all that is needed to read them without the model."""
    ids = _distinct_tokens(tensors["ids"])
    pieces = dict(zip(ids, model.encoder.token_texts(ids), strict=True))
    partial_bytes = {}
    for token, text in pieces.items():
        if _UNDECODED in text:
            partial_bytes[token] = list(model.encoder.to_bytes([token])[0])
    return Atlas(
        source=source,
        tensors=tensors,
        pieces=pieces,
        partial_bytes=partial_bytes,
        signs=_hash_signs(model),
        float16=model.hf.dtype == torch.float16,
    )


def _distinct_tokens(ids: Tensor) -> list[int]:
    """The tokens of all exemplars. Marking them a part at a time takes far less memory than sorting them."""
    is_used = np.zeros(int(ids.max()) + 2, dtype=bool)  # padding has id -1, so it lands in the extra last entry
    for part in np.array_split(ids.numpy(), 64):
        is_used[part] = True
    return np.flatnonzero(is_used[:-1]).tolist()


def hash_weights(model: Model) -> str:
    """A fingerprint of the weights rounded to bfloat16, so that one atlas serves a checkpoint in float32 too."""
    return fingerprint(model, torch.bfloat16)


def hash_items(items: Iterable[object]) -> str:
    """A hash of passages, or of other things that JSON can hold."""
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item, default=int).encode())
    return digest.hexdigest()


def _hash_signs(model: Model) -> str:
    return hash_tensors(np.packbits(weight.signbit().cpu().numpy()) for _, _, weight in iter_weights(model))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
