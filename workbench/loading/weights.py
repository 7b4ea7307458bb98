"""Reading a model's weights, and building a new model from changed ones."""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench.core.hooks import hooks_in
from workbench.core.structure import HOOKS
from workbench.loading import memory
from workbench.loading.adapters import adapter_layers
from workbench.loading.hub import model_class
from workbench.loading.model import Model, check_model
from workbench.loading.saving import source_name
from workbench.support.errors import WorkbenchError


def check_stock_weights(model: Model, *, any_family: bool = False) -> None:
    """The weights must be all that there is to the model, or a model built from them would differ from it."""
    check_model(model)
    layers = () if any_family else range(model.anatomy.n_layers)
    linears = [linear for layer in layers for group in model.anatomy.linears(layer) for linear in group]
    if getattr(model.hf.config, "quantization_config", None) or not all(
        weight.is_floating_point() for weight in model.hf.parameters()
    ):
        raise WorkbenchError(f"{model.name} is quantised, and this changes weights. Load it unquantised.")
    if adapter_layers(model.hf) or not all(type(linear) in (nn.Linear, Conv1D) for linear in linears):
        raise WorkbenchError(f"{model.name} has adapters or custom layers. Merge them into the weights first.")
    if hooks_in(model.hf):
        raise WorkbenchError(
            f"{model.name} has hooks, which a new model would not keep. Leave the `with` block first; "
            "to keep a repair, bake it and load the result."
        )
    for name, _, weight in iter_weights(model):
        if not weight.sum().isfinite() and not weight.isfinite().all():
            raise WorkbenchError(f"{name} in {model.name} holds NaN or infinity. Give an undamaged model.")


def is_tied(model: Model) -> bool:
    head, embedding = model.hf.get_output_embeddings().weight, model.hf.get_input_embeddings().weight
    return bool(model.hf.config.tie_word_embeddings if head.is_meta else head.data_ptr() == embedding.data_ptr())


def iter_weights(model: Model) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Each weight's name, module and value, one at a time. Offloaded ones are fetched, and a tied head is left out."""
    head = model.hf.get_output_embeddings()
    for path, module in model.hf.named_modules():
        if list(module.parameters(recurse=False)) and not (module is head and is_tied(model)):
            with align_module_device(module):
                found = [(name, weight.detach()) for name, weight in module.named_parameters(path, recurse=False)]
            yield from ((name, module, weight) for name, weight in found)


def iter_state(model: Model) -> Iterator[tuple[str, Tensor]]:
    """The weights, and the buffers that a checkpoint holds too, such as some routers' biases."""
    yield from ((name, weight) for name, _, weight in iter_weights(model))
    stored = model.hf.state_dict().keys()
    yield from ((name, buffer) for name, buffer in model.hf.named_buffers() if name in stored)


def block_linears(model: Model) -> dict[str, Any]:
    """The stock linear maps in the model's blocks, by their paths."""
    model.structure.require(HOOKS, model.name)
    modules = (
        each for path in model.structure.blocks for each in model.hf.get_submodule(path).named_modules(prefix=path)
    )
    return {path: module for path, module in modules if type(module) in (nn.Linear, Conv1D)}


def sparse_weights(model: Model) -> list[Tensor]:
    """The blocks' matrices with a tenth of their entries zero, or a hundredth if most have that many.

    Whole rows and columns of zeros do not count.
    """
    linears, shares = list(block_linears(model).values()), []
    for linear in linears:
        with align_module_device(linear):
            used = linear.weight != 0
        room = int(used.any(0).sum()) * int(used.any(1).sum())
        shares.append(1 - int(used.sum()) / room if room else 0.0)
    least = 0.01 if 2 * sum(share > 0.01 for share in shares) > len(shares) else 0.1
    return [linear.weight for linear, share in zip(linears, shares, strict=True) if share > least]


def fingerprint(model: Model, dtype: torch.dtype | None = None) -> str:
    """A hash of all weights, as they are or rounded to `dtype`."""
    digest = hashlib.sha256()
    for _, _, weight in iter_weights(model):
        digest.update(weight.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def config_text(model: Model) -> str:
    """The config, for the key of a cache."""
    return json.dumps(model.hf.config.to_diff_dict() | {"transformers_version": None}, sort_keys=True, default=str)


def build_model(source: Model, config: Any, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> Model:
    """A stock model of this config, which owns copies of the weights."""
    config.tie_word_embeddings = is_tied(source)
    memory.check_fits("The new model", copy.deepcopy(config), source.device, dtype)
    with torch.inference_mode(False):
        with init_empty_weights(include_buffers=False):
            kernel = source.hf.config._attn_implementation
            hf = model_class(config).from_config(config, dtype=dtype, attn_implementation=kernel)
        own, layout = {name: buffer.dtype for name, buffer in hf.named_buffers()}, torch.contiguous_format
        copies = {
            name: value.to(source.device, own.get(name, dtype), copy=True, memory_format=layout)
            for name, value in weights
        }
        hf.load_state_dict(copies, strict=False, assign=True)
        hf.tie_weights()
        hf.to(source.device).eval()
    hf.generation_config = copy.deepcopy(source.hf.generation_config)
    return source.with_weights(hf)


def copy_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    return build_model(model, copy.deepcopy(model.hf.config), iter_state(model), dtype or model.hf.dtype)


def attach_report(new: Model, source: Model, verb: str, report: Any, sketch: list[int] | None = None) -> Model:
    """`sketch` is that of the user's text that the new model was fitted to, by which `wb.compare` recognises it."""
    new.report = report
    new.sketches = [*source.sketches, sketch] if sketch else source.sketches
    return record_step(new, source, verb, repr(report), report.to_dict())


def record_step(new: Model, source: Model, verb: str, summary: str, details: dict[str, Any]) -> Model:
    """Name a new model after its source, and note on it how it was made."""
    step = {"step": verb, "source": source_name(source), "revision": source.revision, "summary": summary}
    new.name, new.revision = f"{source_name(source)}, {verb}", None
    new.history = [*source.history, step | details]
    return new
