"""Which experts each token goes to."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench import Model, activations
from workbench.toolkit import Kind, Prompt, Result, check_model, layers_with, site_name


@dataclass(frozen=True, eq=False, repr=False)
class Routing(Result):
    """What `wb.routing` found.

    Attributes:
        tokens: The prompt's tokens as text.
        layers: Those that have experts.
        weights: [one of `layers`, token, expert]; 0 where the router chose others.
    """

    tokens: list[str]
    layers: list[int]
    weights: np.ndarray

    def to_frame(self) -> pd.DataFrame:
        """One row for each expert that a token went to."""
        rows, positions, experts = np.nonzero(self.weights)
        return pd.DataFrame(
            {
                "layer": np.array(self.layers)[rows],
                "position": positions,
                "token": np.array(self.tokens)[positions],
                "expert": experts,
                "weight": self.weights[rows, positions, experts],
            }
        )

    def __repr__(self) -> str:
        is_chosen = self.weights != 0
        per_token = is_chosen.sum(2).mean()
        per_prompt = is_chosen.any(1).sum(1).mean()
        return (
            f"Routing of {len(self.tokens)} tokens through {len(self.layers)} layers. In a layer, a token goes to "
            f"{per_token:.3g} of {is_chosen.shape[2]} experts, and the prompt uses {per_prompt:.3g}, on average."
        )


def routing(model: Model, prompt: Prompt) -> Routing:
    """In a mixture of experts, returns the weight that each token of a prompt gives to each expert.

        wb.plot(wb.routing(model, "Which is bigger, 9.11 or 9.8?"))

    It is measured under any edit that is active.
    """
    check_model(model)
    layers = layers_with(model, Kind.EXPERTS)
    ids = model.encoder.prompt(prompt).ids
    sites = [site_name(layer, Kind.EXPERTS) for layer in layers]
    by_site = activations(model, [prompt], sites, position="all")
    most_experts = max(layer.experts for layer in model.layers)
    weights = np.zeros((len(layers), len(ids), most_experts), np.float32)
    for row, site in enumerate(sites):
        n_experts = by_site[site].shape[1]
        weights[row, :, :n_experts] = by_site[site]
    return Routing(tokens=model.encoder.sequence_texts(ids), layers=layers, weights=weights)
