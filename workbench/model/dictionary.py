"""A user's sparse autoencoder (SAE), at a site. SAELens and sparsify are never imported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.support.errors import WorkbenchError


@dataclass(frozen=True, eq=False)
class Dictionary:
    """It takes and gives [token, width]. Features are dense, also where the SAE gives only its top few."""

    sae: Any
    shape: tuple[int, ...]  # of the site, for one token
    centred: bool = False  # it was trained on a stream whose mean TransformerLens had removed
    n_features: int = 0

    def encode(self, x: Tensor) -> Tensor:
        """[token, feature], on the SAE's device and in its dtype."""
        weight = next(self.sae.parameters(), None) if isinstance(self.sae, nn.Module) else None
        if weight is not None:
            x = x.to(weight)
        x = self._as_in_training(x)
        takes_heads = getattr(self.sae, "hook_z_reshaping_mode", False)
        encoded = self.sae.encode(x.view(-1, *self.shape) if takes_heads else x)
        if hasattr(encoded, "top_indices"):  # sparsify's
            zeros = encoded.top_acts.new_zeros(len(x), len(self.sae.W_dec))
            return zeros.scatter(1, encoded.top_indices, encoded.top_acts)
        if not isinstance(encoded, Tensor) or encoded.ndim != 2 or len(encoded) != len(x):
            raise WorkbenchError("The SAE's encode must take [token, width] and return a tensor of [token, feature].")
        return encoded

    def decode(self, features: Tensor) -> Tensor:
        """[token, width]."""
        if type(self.sae).__module__.startswith("sparsify."):  # its own decode takes only the top few
            decoded = features @ self.sae.W_dec + self.sae.b_dec
        else:
            decoded = self.sae.decode(features)
        return decoded.flatten(1)

    def splice(self, value: Tensor, point: Callable[[Tensor], Tensor]) -> Tensor | None:
        """x + decode(point(f)) − decode(f), for f = encode(x). The reconstruction's error stays as it was."""
        x = value.flatten(2).flatten(0, 1)  # [token, width]
        features = self.encode(x)
        changed = point(features)
        if changed is features and not features.requires_grad:
            return None
        after = self.decode(changed)
        before = self.decode(self.encode(x))  # an SAE that normalises its input needs one encode for each decode
        return value + (after - before).to(value).view_as(value)

    @torch.no_grad()
    def explained_variance(self, x: Tensor) -> float:
        """The share of the variance over some tokens that their reconstruction keeps."""
        x = x.flatten(1).float()
        rebuilt = self.decode(self.encode(x)).to(x)
        target = self._as_in_training(x)
        error = (rebuilt - target).square().sum()
        variance = (target - target.mean(0)).square().sum()
        return float(1 - error / variance)

    def _as_in_training(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centred else x
