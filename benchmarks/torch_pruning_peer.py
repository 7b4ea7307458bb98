"""Torch-Pruning on the MLPs of a Llama, with seven of its importances. The three that use gradients share them."""

import copy
from functools import cached_property, partial

import torch
import torch_pruning as tp

import workbench as wb
from workbench.running.decoding import draw_tokens
from workbench.running.packing import Tokens

IMPORTANCES = {
    "magnitude": tp.importance.GroupMagnitudeImportance,
    "FPGM": tp.importance.FPGMImportance,
    "LAMP": tp.importance.LAMPImportance,
    "activation": tp.importance.ActivationImportance,
    "Taylor": tp.importance.GroupTaylorImportance,
    "Taylor, multivariable": partial(tp.importance.GroupTaylorImportance, multivariable=True),
    "Hessian": tp.importance.GroupHessianImportance,
}


class Peer:
    def __init__(self, model: wb.Model, windows: list[Tokens]) -> None:
        self.model, self.windows = model, windows

    @cached_property
    def gradients(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """The sums over windows of the MLP weights' gradients, and of their squares.

        The peer's own accumulator of squares keeps only the last window, which would sell it short. So would the
        text's own labels, which mean nothing in the runs of random tokens. The model draws them, as it does for us.
        """
        hf, generator = copy.deepcopy(self.model.hf).requires_grad_(False), torch.Generator().manual_seed(0)
        weights = {name: weight.requires_grad_() for name, weight in hf.named_parameters() if ".mlp." in name}
        sums = {name: (torch.zeros_like(weight), torch.zeros_like(weight)) for name, weight in weights.items()}
        for window in self.windows:
            ids = torch.tensor([window.ids], device=hf.device)
            logits = hf(ids).logits[0]
            loss = torch.nn.functional.cross_entropy(logits, draw_tokens(logits.detach(), generator), reduction="sum")
            grads = torch.autograd.grad(loss, list(weights.values()))
            for (plain, squared), grad in zip(sums.values(), grads, strict=True):
                plain += grad
                squared += grad.square()
        return sums

    def prune(self, name: str, share: float) -> wb.Model:
        hf, importance = copy.deepcopy(self.model.hf), IMPORTANCES[name]()
        hf.config.use_cache = False
        others = [m for path, m in hf.named_modules() if isinstance(m, torch.nn.Linear) and ".mlp." not in path]
        pruner = tp.pruner.BasePruner(
            hf,
            torch.arange(8, device=hf.device)[None],
            importance,
            pruning_ratio=share,
            ignored_layers=[*others, *(layer.mlp.down_proj for layer in hf.model.layers)],
            unwrapped_parameters=[(weight, 0) for weight in hf.parameters() if weight.ndim == 1],  # the norms' gains
            output_transform=lambda output: output.logits,
        )
        if name.startswith(("Taylor", "Hessian")):
            for path, (plain, squared) in self.gradients.items():
                hf.get_parameter(path).grad = (squared if name == "Hessian" else plain).clone()
        if name == "activation":  # it reads one batch only, so that batch holds all the text
            ids = torch.tensor([token for window in self.windows for token in window.ids], device=hf.device)
            with torch.no_grad(), importance.compute_importance(hf):
                hf.model(ids[: len(ids) // 512 * 512].view(-1, 512))
        pruner.step()
        (hf.config.intermediate_size,) = {layer.mlp.down_proj.in_features for layer in hf.model.layers}
        if hf.config.intermediate_size != round(self.model.d_mlp * (1 - share)):
            raise RuntimeError(f"Torch-Pruning's {name} left {hf.config.intermediate_size} neurons.")
        return wb.load(hf, self.model.tokenizer)
