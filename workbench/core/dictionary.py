"""A user's sparse autoencoder (SAE), at a site. SAELens and sparsify are never imported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.support.errors import WorkbenchError

FEATURES = "hook_sae_acts_post"  # SAELens's name for them


@dataclass(frozen=True, eq=False)
class Dictionary:
    """It takes and gives [token, width]. Features are dense, also where the SAE gives only its top few."""

    sae: Any
    shape: tuple[int, ...]  # of the site, for one token
    centred: bool = False  # it was trained on a stream whose mean TransformerLens had removed
    n_features: int = 0

    def encode(self, x: Tensor) -> Tensor:
        weight = next(self.sae.parameters(), None) if isinstance(self.sae, nn.Module) else None
        x = x if weight is None else x.to(weight)
        x = x - x.mean(-1, keepdim=True) if self.centred else x
        found = self.sae.encode(x.view(-1, *self.shape) if self._by_head else x)
        if hasattr(found, "top_indices"):
            return found.top_acts.new_zeros(len(x), len(self.sae.W_dec)).scatter(1, found.top_indices, found.top_acts)
        if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != len(x):
            raise WorkbenchError("The SAE's encode must take [token, width] and return a tensor of [token, feature].")
        return found

    def decode(self, features: Tensor) -> Tensor:
        sparsify = type(self.sae).__module__.startswith("sparsify.")  # whose own decode takes only the top few
        decoded: Tensor = features @ self.sae.W_dec + self.sae.b_dec if sparsify else self.sae.decode(features)
        return decoded.flatten(1)

    @property
    def _by_head(self) -> bool:
        return bool(getattr(self.sae, "hook_z_reshaping_mode", False))

    def splice(self, value: Tensor, point: Callable[[Tensor], Tensor]) -> Tensor | None:
        """x + decode(point(f)) − decode(f), for f = encode(x). The reconstruction's error stays as it was."""
        x = value.flatten(2).flatten(0, 1)
        features = self.encode(x)
        changed = point(features)
        if changed is features and not features.requires_grad:
            return None
        after = self.decode(changed)
        before = self.decode(self.encode(x))  # an SAE that normalises its input needs one encode for each decode
        return value + (after - before).to(value).view_as(value)

    @torch.no_grad()
    def explained_variance(self, x: Tensor) -> float:
        x = x.flatten(1).float()
        rebuilt = self.decode(self.encode(x)).to(x)
        x = x - x.mean(-1, keepdim=True) if self.centred else x
        return float(1 - (rebuilt - x).square().sum() / (x - x.mean(0)).square().sum())
