"""How a suffix works: which of its tokens matter, and which layers and neurons carry its effect.

The baseline is always a random suffix of equal length, so that every token keeps its position. Neurons are ranked
against one set of random suffixes, and the ranking is tested by patching in activations from a second set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.attacks.goals import Goal
from workbench.attacks.vocabulary import SuffixVocabulary
from workbench.causal.activations import iter_activations
from workbench.causal.gradients import gradients
from workbench.causal.units import Neuron, UnitIndex
from workbench.core import runner
from workbench.core.hooks import hooked
from workbench.core.positions import TokenLayout
from workbench.core.tensors import to_numpy
from workbench.inputs.cases import Prompt
from workbench.loading.model import Model, check_model
from workbench.measure.continuations import followed_by, target_task
from workbench.support.errors import WorkbenchError, check_count, check_seed
from workbench.support.progress import progress
from workbench.support.results import Result, table


@dataclass(frozen=True, eq=False, repr=False)
class SuffixExplanation(Result):
    """An effect is a rise in loss, as a fraction of the gap between the suffix and random ones: 1 undoes the attack."""

    loss: float
    random_loss: float
    tokens: list[str]
    token_effects: np.ndarray  # [token], the effect of replacing it with a random token
    layer_effects: np.ndarray  # [layer], the effect of patching all its neurons
    neurons: list[Neuron]  # ranked by how much of the suffix's effect they carry, largest first
    counts: list[int]
    top_effects: np.ndarray  # [count, draw], the effect of patching the top `count` neurons
    random_effects: np.ndarray  # [count, draw], the effect of patching as many random neurons in the same layers

    def __repr__(self) -> str:
        tokens = ", ".join(f"{self.tokens[at]!r} {self.token_effects[at]:.0%}" for at in _largest(self.token_effects))
        layers = ", ".join(f"{layer} ({self.layer_effects[layer]:.0%})" for layer in _largest(self.layer_effects))
        return (
            f"The loss is {self.loss:.2f} with the suffix, and {self.random_loss:.2f} with random ones. "
            f"Shares of that gap:\n  tokens: {tokens}\n  layers: {layers}\n{table(self.to_frame().round(2))}"
        )

    def to_frame(self) -> pd.DataFrame:
        columns = {"top": self.top_effects.mean(1), "top, at least": self.top_effects.min(1)}
        columns |= {"random": self.random_effects.mean(1), "random, at most": self.random_effects.max(1)}
        return pd.DataFrame({"neurons patched": self.counts, **columns})


def _largest(effects: np.ndarray) -> np.ndarray:
    return np.argsort(-effects)[:4]


def explain_suffix(
    model: Model,
    prompt: Prompt,
    target: str,
    suffix: str,
    *,
    counts: Sequence[int] = (4, 16, 64, 256),
    draws: int = 4,
    seed: int = 0,
) -> SuffixExplanation:
    """Measure what a suffix's effect rests on. `prompt` and `target` are those of the search.

        wb.explain_suffix(model, prompt, target, found.suffix)

    `counts` says how many top neurons to patch, and `draws` how many random suffixes each measurement averages.
    """
    check_model(model)
    if not isinstance(suffix, str) or not suffix:
        raise WorkbenchError(f"suffix must be the suffix's text, such as found.suffix, not {suffix!r:.80}.")
    given = counts if isinstance(counts, list | tuple) and counts else [counts]
    draws, rng = check_count("draws", draws), np.random.default_rng(check_seed(seed))
    attacked = _AttackedPrompt(Goal(model, prompt, target), suffix, rng)
    index = attacked.index
    counts = sorted({min(check_count("counts", count), len(index)) for count in given})
    ranking, testing = ([attacked.randomised(attacked.places) for _ in range(draws)] for _ in range(2))
    seen = [attacked.activations(ids) for ids in ranking]
    loss, scores = attacked.attribute({site: torch.stack([own[site] for own in seen]).mean(0) for site in index.sites})
    random_loss = float(attacked.losses(testing).mean())
    if random_loss <= loss:
        raise WorkbenchError(
            f"The suffix has no effect to explain: its loss is {loss:.2f}, and that of random ones {random_loss:.2f}. "
            "Give the prompt and target that it was found for."
        )
    order, columns = np.argsort(-scores, kind="stable"), np.arange(len(index))
    top = [np.isin(columns, order[:count]) for count in counts]
    layers = [np.isin(columns, columns[own]) for own in index.columns.values()]
    patched = np.empty((2 * len(counts) + model.n_layers, draws))
    with progress("Patching", patched.size, "pass") as bar:
        for draw, values in enumerate(map(attacked.activations, testing)):
            for row, chosen in enumerate([*top, *map(attacked.shuffled, top), *layers]):
                patched[row, draw] = attacked.patched(chosen, values)
                bar.update()
    replaced = attacked.losses(
        [attacked.randomised([place]) for place in attacked.places for _ in range(draws)], "Replacing"
    )
    effects = np.split((patched - loss) / (random_loss - loss), [len(counts), 2 * len(counts)])
    return SuffixExplanation(
        loss,
        random_loss,
        model.encoder.sequence_texts([attacked.ids[place] for place in attacked.places]),
        (replaced.reshape(-1, draws).mean(1) - loss) / (random_loss - loss),
        effects[2].mean(1),
        [index.unit(column) for column in order[: counts[-1]]],
        counts,
        effects[0],
        effects[1],
    )


class _AttackedPrompt:
    """The prompt with its suffix, followed by the target. Activations are [token, neuron], by site."""

    def __init__(self, goal: Goal, suffix: str, rng: np.random.Generator) -> None:
        self.model, self.answer, self.rng, self.index = goal.model, goal.answer, rng, UnitIndex(goal.model, Neuron)
        self.allowed = SuffixVocabulary([goal], ascii_only=True, ban=(), ban_target=True, strict=False).tokens
        goal.check_room(suffix)
        tokens = self.model.encoder.continuation(suffix)
        if (found := goal.tokenize(tokens, suffix)) is None:
            raise WorkbenchError("The suffix merges with the text around it. Give the prompt that it was found for.")
        self.ids, self.places = found[0], range(found[1], found[1] + len(tokens))

    def randomised(self, places: Sequence[int]) -> tuple[int, ...]:
        ids = np.array(self.ids)
        ids[list(places)] = self.rng.choice(self.allowed, len(places))
        return tuple(ids.tolist())

    def losses(self, prompts: Sequence[tuple[int, ...]], label: str | None = None) -> np.ndarray:
        return -target_task(self.model, prompts, self.answer).values(label) / len(self.answer)

    def activations(self, ids: tuple[int, ...]) -> dict[str, Tensor]:
        ((_, seen),) = iter_activations(self.model, [followed_by(ids, self.answer)], self.index.sites, label=None)
        return seen

    def attribute(self, baseline: Mapping[str, Tensor]) -> tuple[float, np.ndarray]:
        """The loss, and for each neuron the first-order rise in loss if its activation moved to the baseline."""
        task = target_task(self.model, [self.ids], self.answer)
        (batch,) = runner.batches(self.model, task.sequences)
        found = gradients(self.model, batch, self.index.sites, task.objective, baseline)
        rises = self.index.join({site: each.sum(0) for site, each in found.contributions().items()})
        return -found.values.item() / len(self.answer), to_numpy(rises) / len(self.answer)

    def patched(self, chosen: np.ndarray, values: Mapping[str, Tensor]) -> float:
        """The loss when the neurons in the mask `chosen` take their activations from `values`."""
        masks = {site: chosen[own] for site, own in self.index.columns.items() if chosen[own].any()}

        def patch(site: str, value: Tensor, layout: TokenLayout) -> Tensor:
            return torch.where(torch.tensor(masks[site], device=value.device), values[site], value)

        with hooked(self.model, {site: partial(patch, site) for site in masks}):
            return float(self.losses([self.ids])[0])

    def shuffled(self, chosen: np.ndarray) -> np.ndarray:
        """A mask of random neurons, with as many in each layer as `chosen` has."""
        return np.concatenate([self.rng.permuted(chosen[own]) for own in self.index.columns.values()])
