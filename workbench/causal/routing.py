"""Which experts each token goes to."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench.causal.activations import activations
from workbench.core.sites import layers_with, site_name
from workbench.core.structure import EXPERTS
from workbench.inputs.cases import Prompt
from workbench.loading.model import Model, check_model
from workbench.support.results import Result


@dataclass(frozen=True, eq=False, repr=False)
class Routing(Result):
    tokens: list[str]
    layers: list[int]  # those that have experts
    weights: np.ndarray  # [one of `layers`, token, expert]; 0 where the router chose other experts

    def to_frame(self) -> pd.DataFrame:
        """One row for each expert that a token went to."""
        row, position, expert = chosen = np.nonzero(self.weights)
        layer, token = np.array(self.layers)[row], np.array(self.tokens)[position]
        return pd.DataFrame(
            {"layer": layer, "position": position, "token": token, "expert": expert, "weight": self.weights[chosen]}
        )

    def __repr__(self) -> str:
        chosen = self.weights != 0
        return (
            f"Routing of {len(self.tokens)} tokens through {len(self.layers)} layers. In a layer, a token goes to "
            f"{chosen.sum(2).mean():.3g} of {chosen.shape[2]} experts, and the prompt uses "
            f"{chosen.any(1).sum(1).mean():.3g}, on average."
        )


def routing(model: Model, prompt: Prompt) -> Routing:
    """In a mixture of experts, the weight that each token of a prompt gives to each expert, under any active edit.

    wb.plot(wb.routing(model, "Which is bigger, 9.11 or 9.8?"))
    """
    check_model(model)
    layers, ids = layers_with(model, EXPERTS), model.encoder.prompt(prompt).ids
    names = [site_name(layer, EXPERTS) for layer in layers]
    found = activations(model, [prompt], names, position="all")
    weights = np.zeros((len(layers), len(ids), max(layer.experts for layer in model.layers)), np.float32)
    for own, name in zip(weights, names, strict=True):
        own[:, : found[name].shape[1]] = found[name]
    return Routing(model.encoder.sequence_texts(ids), layers, weights)
