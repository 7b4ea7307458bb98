"""Checks and conversions that every measurement makes on its tensors."""

import numpy as np
import torch
from torch import Tensor

from workbench.support.errors import WorkbenchError


def check_gradients(what: str) -> None:
    if torch.is_inference_mode_enabled():
        raise WorkbenchError(f"{what} needs gradients. Call it outside torch.inference_mode(); no_grad is fine.")


def check_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise WorkbenchError(
            "The model gave NaN or infinity. Check its weights, use a gentler edit, or load it in bfloat16 or float32."
        )
    return values


def to_numpy(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()
