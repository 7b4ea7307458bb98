"""Models that hold peft's adapters, such as LoRA, in place of their stock layers."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from workbench.core.hooks import hooks_in
from workbench.core.model import ModelBase, eval_mode
from workbench.loading.hub import model_class
from workbench.support.errors import WorkbenchError

M = TypeVar("M", bound=ModelBase)


def adapter_layers(hf: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in hf.named_modules() if hasattr(module, "get_base_layer")}


def sharing_weights(model: M) -> M:
    """A twin with modules of its own, whose frozen weights share their memory with the model's."""
    if any(weight.is_meta or not weight.is_floating_point() for weight in model.hf.parameters()):
        raise WorkbenchError("An offloaded or quantised model cannot be trained here.")
    source = merged(model).hf
    shared = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in source.parameters()}
    return model.with_weights(
        copy.deepcopy(source, shared | {id(x): x for x in (*hooks_in(source), *source.buffers())})
    )


def with_lora(model: M, paths: list[str], rank: int, seed: int) -> M:
    """Puts float32 adapters on some linear maps, in place."""
    from peft import LoraConfig, inject_adapter_in_model

    transposed = not isinstance(model.hf.get_submodule(paths[0]), nn.Linear)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=paths, fan_in_fan_out=transposed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            adapted = model.with_weights(inject_adapter_in_model(config, model.hf))
        except ValueError as error:
            raise WorkbenchError(f"peft cannot put LoRA on {model.name}, so train it in full. {error}") from error
    for weight in adapted.hf.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    return adapted


def merged(model: M) -> M:
    """The model itself if it has no adapters, or else a copy with the active ones merged into its weights."""
    if not adapter_layers(model.hf):
        return model
    refusal = f"The adapters of {model.name} cannot be merged into a stock checkpoint. Save them with peft instead."
    if any(weight.is_meta or not weight.is_floating_point() for weight in model.hf.parameters()):
        raise WorkbenchError(refusal)
    hf = copy.deepcopy(model.hf, {id(hook): hook for hook in hooks_in(model.hf)})
    for path, layer in adapter_layers(hf).items():
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        elif not (layer.disable_adapters or layer.merged):
            layer.merge()
        hf.set_submodule(path, layer.get_base_layer())
    hf._hf_peft_config_loaded = False  # or transformers would save only an adapter
    twin = model.with_weights(hf)
    twin.history = model.history
    with torch.device("meta"):
        stock = model_class(hf.config).from_config(copy.deepcopy(hf.config), trust_remote_code=False)
    with torch.no_grad(), eval_mode(model), eval_mode(twin):
        ids = torch.arange(3, 11, device=model.device)[None]
        theirs, ours = (each.hf(ids).logits.float().log_softmax(-1) for each in (model, twin))
    tolerance = 0.02 if hf.dtype == torch.float32 else 0.5
    if hf.state_dict().keys() != stock.state_dict().keys() or not (theirs - ours).abs().mean() < tolerance:
        raise WorkbenchError(refusal)
    return twin
