"""A model as a folder that stock transformers loads, with a card that says how it was made."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils.modeling import get_state_dict_offloaded_model

from workbench.core.hooks import Hook, edits_in, has_foreign_hooks
from workbench.core.model import ModelBase
from workbench.loading.adapters import M, merged
from workbench.support.errors import WorkbenchError, check_choice
from workbench.support.formats import Format, Schema
from workbench.support.storage import PathLike, as_path, atomic_write, check_space, check_writable, shareable_name


class _Step(Schema):
    source: str
    summary: str


class _History(Schema):
    steps: list[_Step]


HISTORY = "workbench.json"
FORMAT = Format(
    "workbench.history", 1, _History, "a model's history", "Restore it, or delete it to load the model without one."
)
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def named_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def check_destination(folder: PathLike, *sources: str) -> Path:
    """Fails now for a folder that `save_model` would refuse. `sources` are the names of the models that were read."""
    for source in (as_path(name) for name in sources):
        if source.is_dir() and source.resolve() == as_path(folder).resolve():
            raise WorkbenchError(f"{folder} holds the source model, which is never overwritten. Name a new folder.")
    return check_writable(folder, folder=True)


def to_save(model: M, baked: Mapping[str, Hook] | None = None) -> M:
    """The model whose weights alone compute what this one does now. `baked` are edits that the caller writes in."""
    expected = [(site, getattr(hook, "args", hook)) for site, hook in (baked or {}).items()]
    active = [(site, getattr(hook, "args", hook)) for site, hook in edits_in(model.hf)]
    if any(edit not in expected for edit in active) or len(active) not in (0, len(expected)):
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
    model: ModelBase, folder: PathLike, dtype: str | torch.dtype | None, replaced: Mapping[str, torch.Tensor]
) -> Iterator[Path]:
    """Writes the model with some weights replaced. The block can add files to the draft."""
    hf = model.hf
    path = check_destination(folder, model.name)
    stored = hf.dtype if dtype is None else named_dtype(dtype)
    check_space(path, model.n_parameters * stored.itemsize)
    offloaded = any(weight.is_meta for weight in hf.parameters())
    weights = get_state_dict_offloaded_model(hf) if offloaded else hf.state_dict(keep_vars=True)
    weights |= replaced
    cast = {id(weight): _cast(weight.detach(), stored) for weight in weights.values()}  # tied weights stay one tensor
    # A history that an earlier release wrote may hold hashes of the user's text.
    steps = [{key: value for key, value in step.items() if key != "sketch"} for step in model.history]
    # Saving writes the dtype and the class into the config, so it gets a copy.
    with atomic_write(path, folder=True) as draft, patch.object(hf, "config", copy.deepcopy(hf.config)):
        hf.save_pretrained(draft, state_dict={name: cast[id(weight)] for name, weight in weights.items()})
        hf.config.dtype = stored
        hf.config.save_pretrained(draft)
        model.tokenizer.save_pretrained(draft)
        (draft / HISTORY).write_text(json.dumps(FORMAT.header | {"steps": steps}) + "\n", encoding="utf-8")
        (draft / "README.md").write_text(_card(model, stored), encoding="utf-8")
        yield draft


def _cast(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if weight.dtype == dtype or not weight.is_floating_point():
        return weight
    if weight.abs().max() > torch.finfo(dtype).max:
        raise WorkbenchError(f"A weight is too large for {dtype}. Save in bfloat16 or float32.")
    return weight.to("cpu", dtype)


def read_history(folder: Path) -> list[dict[str, Any]]:
    path = folder / HISTORY
    return [step.model_dump() for step in FORMAT.read(path).steps] if path.exists() else []


def source_name(model: ModelBase) -> str:
    """A hub id, or a folder's last name: a card may be published, so it holds no local path."""
    return shareable_name(model.name) if model.revision is None else model.name


def _as_code(text: str) -> str:
    """As an indented block of Markdown, which no kind of line end can leave."""
    return "\n".join("    " + line for line in text.splitlines())


def _card(model: ModelBase, dtype: torch.dtype) -> str:
    first: dict[str, Any] = next(iter(model.history), {"source": source_name(model), "revision": model.revision})
    source = " ".join(first["source"].replace("`", " ").splitlines())
    base = f"base_model: {json.dumps(source)}\n" if first.get("revision") else ""
    at = f" at revision `{first['revision']}`" if first.get("revision") else ""
    steps = "\n\n".join(_as_code(step["summary"]) for step in model.history) or "No step was recorded."
    if dtype.itemsize <= model.hf.dtype.itemsize and dtype != model.hf.dtype:
        steps += "\n\nThe weights were rounded when they were saved, after any figure above was measured."
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: text-generation\n{base}---\n\n"
        f"# A model derived from `{source}`\n\n"
        f"It has {model.n_parameters:,} parameters in {str(dtype).removeprefix('torch.')}, and comes from "
        f"`{source}`{at}, whose licence and limits apply. `AutoModelForCausalLM.from_pretrained` loads it.\n\n"
        f"## What was done\n\n{steps}\n\n"
        f"`{HISTORY}` has the details. Measure the model on your own tasks before you rely on it.\n"
    )
