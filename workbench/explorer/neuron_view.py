"""The part of the explorer that shows what the chosen neuron responds to."""

from collections.abc import Callable

import ipywidgets as widgets

import workbench as wb
from workbench import Atlas, Description, Model, Neuron
from workbench.explorer import panels
from workbench.explorer.exploration import Exploration
from workbench.studies.meanings.descriptions import gather_evidence
from workbench.toolkit import PathLike


class NeuronView(widgets.HTML):
    """A neuron's activations on the prompt, and its exemplars and labels once those have been asked for."""

    def __init__(self, model: Model, atlas: Atlas | None, embedder: PathLike, say: Callable[[str], None]) -> None:
        hint = panels.note("Click a neuron to see what it responds to.")
        super().__init__(hint, layout={"flex": "1 1 380px", "min_width": "0"})
        self.atlas = atlas
        self._model = model
        self._embedder = embedder
        self._say = say
        self._labelled: dict[Neuron, dict[int, Description]] = {}  # by sign

    def show(self, neuron: Neuron, state: Exploration) -> None:
        if self.atlas is not None and neuron not in self.atlas:
            self.value = panels.note(f"{neuron} is not in the atlas that you gave, so it has no exemplars.")
            return
        tokens, activations = state.activations(neuron)
        if self.atlas is None:
            self.value = panels.neuron_alone(neuron, tokens, activations)
            return
        if neuron in self._labelled:
            descriptions = list(self._labelled[neuron].values())
        else:
            descriptions = [gather_evidence(self._model, self.atlas, neuron, sign) for sign in (1, -1)]
        self.value = panels.neuron_with_exemplars(self.atlas[neuron], tokens, activations, descriptions)

    def fetch_atlas(self) -> Atlas:
        """The user's atlas, or else the default one, which is made or read from the cache."""
        if self.atlas is None:
            self._say("Making the atlas: one pass over 19,000 tokens, then cached…")
            self.atlas = wb.atlas(self._model)
        return self.atlas

    def label(self, neuron: Neuron, others: list[Neuron]) -> None:
        """Labels a neuron. The test is a pass over text, so it labels the others while it is at it."""
        atlas = self.fetch_atlas()
        if neuron in self._labelled:
            return
        self._say("Testing labels on 9,000 held-out tokens…")
        neurons = [neuron] + [other for other in others if other in atlas and other != neuron]
        for description in wb.describe(self._model, neurons, atlas=atlas, embedder=self._embedder):
            self._labelled.setdefault(description.neuron, {})[description.sign] = description
