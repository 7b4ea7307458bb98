"""Reading a model's weights, and building a new model from changed ones."""

import copy
import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench.hooks.layout import hooks_in
from workbench.model import memory
from workbench.model.adapters import adapter_layers
from workbench.model.families import Anatomy
from workbench.model.hub import model_class
from workbench.model.model import Model, check_model
from workbench.model.saving import source_name
from workbench.model.structure import HOOKS
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import hash_tensors


def check_stock_weights(model: Model, *, any_family: bool = False) -> None:
    """The weights must be all that there is to the model, or a model built from them would differ from it."""
    check_model(model)
    linears = [] if any_family else _linears_of_the_table(model)
    is_floating = all(weight.is_floating_point() for weight in model.hf.parameters())
    if getattr(model.hf.config, "quantization_config", None) or not is_floating:
        raise WorkbenchError(f"{model.name} is quantised, and this changes weights. Load it unquantised.")
    if adapter_layers(model.hf) or not all(map(_is_stock_linear, linears)):
        raise WorkbenchError(f"{model.name} has adapters or custom layers. Merge them into the weights first.")
    if hooks_in(model.hf):
        raise WorkbenchError(
            f"{model.name} has hooks, which a new model would not keep. Leave the `with` block first; "
            "to keep a repair, bake it and load the result."
        )
    for name, _, weight in iter_weights(model):
        if not weight.sum().isfinite() and not weight.isfinite().all():  # the sum is quicker
            raise WorkbenchError(f"{name} in {model.name} holds NaN or infinity. Give an undamaged model.")


def _linears_of_the_table(model: Model) -> list[nn.Module]:
    anatomy = Anatomy(model.hf)
    linears = []
    for layer in range(anatomy.n_layers):
        for group in anatomy.linears(layer):
            linears.extend(group)
    return linears


def _is_stock_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)


def is_tied(model: Model) -> bool:
    """Whether the output head is the embedding."""
    head = model.hf.get_output_embeddings().weight
    if head.is_meta:  # offloaded, so it has no memory to compare
        return bool(model.hf.config.tie_word_embeddings)
    return bool(head.data_ptr() == model.hf.get_input_embeddings().weight.data_ptr())


def iter_weights(model: Model) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Each weight's name, module and value, one at a time. Offloaded ones are fetched, and a tied head is left out."""
    head = model.hf.get_output_embeddings()
    for path, module in model.hf.named_modules():
        if not list(module.parameters(recurse=False)) or (module is head and is_tied(model)):
            continue
        with align_module_device(module):
            weights = {name: weight.detach() for name, weight in module.named_parameters(path, recurse=False)}
        for name, weight in weights.items():
            yield name, module, weight


def iter_state(model: Model) -> Iterator[tuple[str, Tensor]]:
    """The weights, and the buffers that a checkpoint holds too, such as some routers' biases."""
    for name, _, weight in iter_weights(model):
        yield name, weight
    stored_names = model.hf.state_dict().keys()
    for name, buffer in model.hf.named_buffers():
        if name in stored_names:
            yield name, buffer


def block_linears(model: Model) -> dict[str, Any]:
    """The stock linear maps in the model's blocks, by their paths."""
    model.structure.require(HOOKS, model.name)
    linears = {}
    for block in model.structure.blocks:
        for path, module in model.hf.get_submodule(block).named_modules(prefix=block):
            if _is_stock_linear(module):
                linears[path] = module
    return linears


def sparse_weights(model: Model) -> list[Tensor]:
    """The blocks' matrices with a tenth of their entries zero, or a hundredth if most have that many."""
    linears = list(block_linears(model).values())
    shares = [_share_of_zeros(linear) for linear in linears]
    most_are_sparse = sum(share > 0.01 for share in shares) > len(shares) / 2
    threshold = 0.01 if most_are_sparse else 0.1
    return [linear.weight for linear, share in zip(linears, shares, strict=True) if share > threshold]


def _share_of_zeros(linear: Any) -> float:
    """Whole rows and columns of zeros do not count."""
    with align_module_device(linear):
        is_used = linear.weight != 0
    n_entries = int(is_used.any(0).sum()) * int(is_used.any(1).sum())
    return 1 - int(is_used.sum()) / n_entries if n_entries else 0.0


def fingerprint(model: Model, dtype: torch.dtype | None = None) -> str:
    """A hash of all weights, as they are or rounded to `dtype`."""
    return hash_tensors(weight.to("cpu", dtype) for _, _, weight in iter_weights(model))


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
        buffer_dtypes = {name: buffer.dtype for name, buffer in hf.named_buffers()}
        copies = {}
        for name, value in weights:
            new_dtype = buffer_dtypes.get(name, dtype)
            copies[name] = value.to(source.device, new_dtype, copy=True, memory_format=torch.contiguous_format)
        hf.load_state_dict(copies, strict=False, assign=True)
        hf.tie_weights()
        hf.to(source.device).eval()
    hf.generation_config = copy.deepcopy(source.hf.generation_config)
    return source.with_weights(hf)


def copy_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """A stock model with copies of all the weights, in `dtype` if one is given."""
    return build_model(model, copy.deepcopy(model.hf.config), iter_state(model), dtype or model.hf.dtype)


def attach_report(new: Model, source: Model, verb: str, report: Any, sketch: list[int] | None = None) -> Model:
    """Makes a result the new model's `report`, and the last step of its history.

    `sketch` is that of the user's text that the new model was fitted to, by which `wb.compare` recognises it.
    """
    new.report = report
    new.sketches = [*source.sketches, sketch] if sketch else source.sketches
    return record_step(new, source, verb, repr(report), report.to_dict())


def record_step(new: Model, source: Model, verb: str, summary: str, details: dict[str, Any]) -> Model:
    """Name a new model after its source, and note on it how it was made."""
    step = {"step": verb, "source": source_name(source), "revision": source.revision, "summary": summary}
    new.name = f"{source_name(source)}, {verb}"
    new.revision = None
    new.history = [*source.history, step | details]
    return new
