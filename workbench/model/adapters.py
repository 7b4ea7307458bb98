"""peft's adapters, such as LoRA, on a model in memory: putting them on, and merging them into its weights."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workbench.hooks.layout import hooks_in
from workbench.model.hub import model_class
from workbench.running.runner import eval_mode
from workbench.support.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.model.model import Model

WHAT_MERGES = "Only adapters that change weights, such as LoRA, DoRA and IA3, can be merged and studied."


def is_peft_model(source: Any) -> bool:
    """Whether it is peft's wrapper around a model. A transformers model can also hold adapters with no wrapper."""
    return isinstance(source, nn.Module) and not isinstance(source, PreTrainedModel) and hasattr(source, "peft_config")


def adapter_layers(hf: nn.Module) -> dict[str, Any]:
    """By path, the layers that peft has put in place of stock ones."""
    return {path: module for path, module in hf.named_modules() if hasattr(module, "get_base_layer")}


def sharing_weights(model: Model) -> Model:
    """A twin with modules of its own, whose frozen weights share their memory with the model's."""
    if _is_offloaded_or_quantised(model.hf):
        raise WorkbenchError("An offloaded or quantised model cannot be trained here.")
    source = merged(model).hf
    # In place of each object that this lists by its id, deepcopy takes what is given here.
    not_copied = {id(item): item for item in (*hooks_in(source), *source.buffers())}
    for weight in source.parameters():
        not_copied[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False)
    return model.with_weights(copy.deepcopy(source, not_copied))


def with_lora(model: Model, paths: list[str], rank: int, seed: int) -> Model:
    """Puts float32 adapters on some linear maps, in place."""
    from peft import LoraConfig, inject_adapter_in_model

    is_transposed = not isinstance(model.hf.get_submodule(paths[0]), nn.Linear)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=paths, fan_in_fan_out=is_transposed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            adapted = model.with_weights(inject_adapter_in_model(config, model.hf))
        except ValueError as error:
            raise WorkbenchError(f"peft cannot put LoRA on {model.name}, so train it in full. {error}") from error
    for weight in adapted.hf.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return adapted


def merged(model: Model) -> Model:
    """The model itself if it has no adapters, or else a copy with the active ones merged into its weights."""
    if not adapter_layers(model.hf):
        return model
    refusal = f"The adapters of {model.name} cannot be merged into a stock checkpoint. Save them with peft instead."
    if _is_offloaded_or_quantised(model.hf):
        raise WorkbenchError(refusal)
    same_hooks = {id(hook): hook for hook in hooks_in(model.hf)}
    twin = model.with_weights(copy.deepcopy(model.hf, same_hooks))
    twin.history = model.history
    with eval_mode(twin):
        _merge(twin.hf, model.name, refusal)
    with torch.device("meta"):
        stock = model_class(twin.hf.config).from_config(copy.deepcopy(twin.hf.config), trust_remote_code=False)
    if twin.hf.state_dict().keys() != stock.state_dict().keys():
        raise WorkbenchError(refusal)
    return twin


def unwrapped(peft_model: Any, name: str) -> Any:
    """The stock transformers model that computes what a PeftModel does. The PeftModel is used up."""
    hf = peft_model.get_base_model()
    if not hasattr(peft_model.base_model, "merge_and_unload"):
        raise WorkbenchError(f"{name} adds tokens or layers to the model. {WHAT_MERGES}")
    if getattr(hf.config, "quantization_config", None):
        raise WorkbenchError(f"The base model of {name} is quantised, so merging would round it. Load it unquantised.")
    if hf.config.is_encoder_decoder or hf.get_output_embeddings() is None:
        return hf  # for wb.load to refuse
    refusal = (
        f"Merging {name} changed what it computes, as happens if it is disabled, or adapts an embedding that is "
        "tied to the output head. Enable it, or load its base model with tie_word_embeddings=False."
    )
    return _merge(peft_model.eval(), name, refusal)


@torch.no_grad()
def _merge(adapted: Any, name: str, refusal: str) -> Any:
    """Merges adapters in place, and returns the transformers model. It raises `refusal` if the output has changed."""
    before = _sample_log_probs(adapted)
    try:
        hf = adapted.merge_and_unload() if is_peft_model(adapted) else _unload_layers(adapted)
    except (ValueError, NotImplementedError) as error:
        raise WorkbenchError(f"{name} cannot be merged: {error} {WHAT_MERGES}") from error
    vars(hf).pop("peft_config", None)
    hf._hf_peft_config_loaded = False  # or transformers would save only an adapter

    change = (before - _sample_log_probs(hf)).abs().mean()
    tolerance = 0.02 if hf.dtype == torch.float32 else 0.5
    if not change < tolerance:  # NaN fails too
        raise WorkbenchError(refusal)
    return hf


def _unload_layers(hf: nn.Module) -> nn.Module:
    """peft's `merge_and_unload` belongs to its wrapper. Without one, each layer merges itself."""
    for path, layer in adapter_layers(hf).items():
        if layer.disable_adapters:
            if layer.merged:
                layer.unmerge()
        elif not layer.merged:
            layer.merge()
        hf.set_submodule(path, layer.get_base_layer())
    return hf


def _sample_log_probs(hf: Any) -> Tensor:
    ids = torch.arange(3, 11, device=hf.device)[None]
    return hf(input_ids=ids).logits.float().log_softmax(-1)


def _is_offloaded_or_quantised(hf: nn.Module) -> bool:
    return any(weight.is_meta or not weight.is_floating_point() for weight in hf.parameters())
