"""A model as a folder that stock transformers loads, with a card that says how it was made."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils.modeling import get_state_dict_offloaded_model

from workbench.hooks.hooks import Hook, edits_in
from workbench.model.adapters import merged
from workbench.model.hooking import are_active, has_foreign_hooks
from workbench.support.errors import WorkbenchError, check_choice
from workbench.support.formats import Format, Schema
from workbench.support.storage import PathLike, as_path, atomic_write, check_space, check_writable, shareable_name
from workbench.support.tensors import replaced

if TYPE_CHECKING:
    from workbench.model.model import Model


class _HistoryStep(Schema):
    source: str
    summary: str


class _History(Schema):
    steps: list[_HistoryStep]


HISTORY = "workbench.json"
FORMAT = Format(
    "workbench.history", 1, _History, "a model's history", "Restore it, or delete it to load the model without one."
)
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def named_dtype(dtype: str | torch.dtype) -> torch.dtype:
    """A user's choice of dtype, by its name or as itself."""
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def check_destination(folder: PathLike, *sources: str) -> Path:
    """Fails now for a folder that `save_model` would refuse. `sources` are the names of the models that were read."""
    for source in map(as_path, sources):
        if source.is_dir() and source.resolve() == as_path(folder).resolve():
            raise WorkbenchError(f"{folder} holds the source model, which is never overwritten. Name a new folder.")
    return check_writable(folder, folder=True)


def to_save(model: Model, baked: Mapping[str, Hook] | None = None) -> Model:
    """The model whose weights alone compute what this one does now. `baked` are edits that the caller writes in."""
    n_active = len(edits_in(model.hf))
    is_all_baked = baked and len(baked) == n_active and are_active(model, baked)
    if n_active and not is_all_baked:
        raise WorkbenchError(
            f"{model.name} has hooks that edit it, which a checkpoint would not keep. Leave the `with` block first; "
            "to keep an edit of neurons, bake it as a repair."
        )
    if has_foreign_hooks(model.hf):
        raise WorkbenchError(
            f"{model.name} has PyTorch hooks of your own, which a checkpoint would not keep. Remove them first."
        )
    return merged(model)


@contextmanager
def save_model(
    model: Model, folder: PathLike, dtype: str | torch.dtype | None, new_weights: Mapping[str, torch.Tensor]
) -> Iterator[Path]:
    """Writes the model with some weights replaced. The block can add files to the draft."""
    hf = model.hf
    path = check_destination(folder, model.name)
    stored_dtype = hf.dtype if dtype is None else named_dtype(dtype)
    check_space(path, model.n_parameters * stored_dtype.itemsize)
    weights = _weights_to_store(hf, new_weights, stored_dtype)
    # Saving writes the dtype and the class into the config, so it gets a copy.
    with atomic_write(path, folder=True) as draft, replaced(hf, "config", copy.deepcopy(hf.config)):
        hf.save_pretrained(draft, state_dict=weights)
        hf.config.dtype = stored_dtype
        hf.config.save_pretrained(draft)
        model.tokenizer.save_pretrained(draft)
        (draft / HISTORY).write_text(_history_text(model), encoding="utf-8")
        (draft / "README.md").write_text(_card(model, stored_dtype), encoding="utf-8")
        yield draft


def _weights_to_store(hf: Any, new_weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    is_offloaded = any(weight.is_meta for weight in hf.parameters())
    weights = get_state_dict_offloaded_model(hf) if is_offloaded else hf.state_dict(keep_vars=True)
    weights |= new_weights
    cast = {id(weight): _cast(weight.detach(), dtype) for weight in weights.values()}  # tied weights stay one tensor
    return {name: cast[id(weight)] for name, weight in weights.items()}


def _cast(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if weight.dtype == dtype or not weight.is_floating_point():
        return weight
    if weight.abs().max() > torch.finfo(dtype).max:
        raise WorkbenchError(f"A weight is too large for {dtype}. Save in bfloat16 or float32.")
    return weight.to("cpu", dtype)


def _history_text(model: Model) -> str:
    steps = [dict(step) for step in model.history]
    for step in steps:
        step.pop("sketch", None)  # a history that an earlier release wrote may hold hashes of the user's text
    return json.dumps(FORMAT.header | {"steps": steps}) + "\n"


def read_history(folder: Path) -> list[dict[str, Any]]:
    """The steps that made a saved model. A folder from elsewhere has none."""
    path = folder / HISTORY
    if not path.exists():
        return []
    return [step.model_dump() for step in FORMAT.read(path).steps]


def source_name(model: Model) -> str:
    """A hub id, or a folder's last name: a card may be published, so it holds no local path."""
    return shareable_name(model.name) if model.revision is None else model.name


def _as_code(text: str) -> str:
    """As an indented block of Markdown, which no kind of line end can leave."""
    return "\n".join("    " + line for line in text.splitlines())


def _card(model: Model, dtype: torch.dtype) -> str:
    """The README of a saved model, with the front matter that the hub reads."""
    original: dict[str, Any] = {"source": source_name(model), "revision": model.revision}
    if model.history:
        original = model.history[0]
    source = " ".join(original["source"].replace("`", " ").splitlines())
    base_model_line = at_revision = ""
    if original.get("revision"):  # it came from the hub
        base_model_line = f"base_model: {json.dumps(source)}\n"
        at_revision = f" at revision `{original['revision']}`"
    steps = "\n\n".join(_as_code(step["summary"]) for step in model.history) or "No step was recorded."
    if dtype.itemsize <= model.hf.dtype.itemsize and dtype != model.hf.dtype:
        steps += "\n\nThe weights were rounded when they were saved, after any figure above was measured."
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: text-generation\n{base_model_line}---\n\n"
        f"# A model derived from `{source}`\n\n"
        f"It has {model.n_parameters:,} parameters in {str(dtype).removeprefix('torch.')}, and comes from "
        f"`{source}`{at_revision}, whose licence and limits apply. "
        "`AutoModelForCausalLM.from_pretrained` loads it.\n\n"
        f"## What was done\n\n{steps}\n\n"
        f"`{HISTORY}` has the details. Measure the model on your own tasks before you rely on it.\n"
    )
