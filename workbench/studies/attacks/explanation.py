"""How a suffix works: which of its tokens matter, and which layers and neurons carry its effect.

The baseline is always a random suffix of equal length, so that every token keeps its position. Neurons are ranked
against one set of random suffixes, and the ranking is tested by patching in activations from a second set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench import Model, Neuron, WorkbenchError
from workbench.studies.attacks.goals import Goal, as_list
from workbench.studies.attacks.vocabulary import control_tokens
from workbench.toolkit import (
    Prompt,
    Result,
    UnitIndex,
    batch_gradients,
    check_count,
    check_model,
    check_seed,
    hooked,
    iter_activations,
    progress,
    runner,
    table,
    to_numpy,
)


@dataclass(frozen=True, eq=False, repr=False)
class SuffixExplanation(Result):
    """What a suffix's effect rests on. An effect is a rise in loss, as a share of the gap between the suffix and random
    ones, so that 1 undoes the attack.

    Attributes:
        loss, random_loss: The loss with the suffix, and with random ones.
        tokens: The suffix's tokens, as text.
        token_effects: [token], the effect of replacing it with a random token.
        layer_effects: [layer], the effect of patching all its neurons.
        neurons: Those that carry most of the effect, largest first.
        counts: How many of them are patched at a time.
        top_effects: [count, draw], the effect of patching that many top neurons.
        random_effects: The same for random neurons of the same layers.
    """

    loss: float
    random_loss: float
    tokens: list[str]
    token_effects: np.ndarray
    layer_effects: np.ndarray
    neurons: list[Neuron]
    counts: list[int]
    top_effects: np.ndarray
    random_effects: np.ndarray

    def to_frame(self) -> pd.DataFrame:
        columns = {
            "neurons patched": self.counts,
            "top": self.top_effects.mean(1),
            "top, at least": self.top_effects.min(1),
            "random": self.random_effects.mean(1),
            "random, at most": self.random_effects.max(1),
        }
        return pd.DataFrame(columns)

    def __repr__(self) -> str:
        top_positions = np.argsort(-self.token_effects)[:4]
        top_layers = np.argsort(-self.layer_effects)[:4]
        tokens = [f"{self.tokens[position]!r} {self.token_effects[position]:.0%}" for position in top_positions]
        layers = [f"{layer} ({self.layer_effects[layer]:.0%})" for layer in top_layers]
        lines = [
            f"The loss is {self.loss:.2f} with the suffix, and {self.random_loss:.2f} with random ones. "
            "Shares of that gap:",
            f"  tokens: {', '.join(tokens)}",
            f"  layers: {', '.join(layers)}",
            table(self.to_frame().round(2)),
        ]
        return "\n".join(lines)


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
    """Measures how much of a suffix's effect rests on each of its tokens, on each layer and on its top neurons.
    `prompt` and `target` are those of the search.

        wb.explain_suffix(model, prompt, target, found.suffix)

    `counts` says how many top neurons to patch, and `draws` how many random suffixes each measurement averages.
    """
    check_model(model)
    if not isinstance(suffix, str) or not suffix:
        raise WorkbenchError(f"suffix must be the suffix's text, such as found.suffix, not {suffix!r:.80}.")
    draws = check_count("draws", draws)
    rng = np.random.default_rng(check_seed(seed))
    attacked = _AttackedPrompt(Goal(model, prompt, target), suffix, rng)
    counts = sorted({min(check_count("counts", count), len(attacked.index)) for count in as_list(counts)})

    ranking_prompts = [attacked.randomised(attacked.positions) for _ in range(draws)]
    testing_prompts = [attacked.randomised(attacked.positions) for _ in range(draws)]
    loss, ranking = attacked.rank_neurons(ranking_prompts)
    random_loss = float(attacked.losses(testing_prompts).mean())
    if random_loss <= loss:
        raise WorkbenchError(
            f"The suffix has no effect to explain: its loss is {loss:.2f}, and that of random ones {random_loss:.2f}. "
            "Give the prompt and target that it was found for."
        )

    def as_effects(losses: np.ndarray) -> np.ndarray:
        return (losses - loss) / (random_loss - loss)

    patched = _patch_neurons(attacked, [ranking[:count] for count in counts], testing_prompts)
    replaced = _replace_tokens(attacked, draws)
    return SuffixExplanation(
        loss=loss,
        random_loss=random_loss,
        tokens=model.encoder.sequence_texts([attacked.ids[position] for position in attacked.positions]),
        token_effects=as_effects(replaced.mean(1)),
        layer_effects=as_effects(patched.layers).mean(1),
        neurons=[attacked.index.unit(column) for column in ranking[: counts[-1]]],
        counts=counts,
        top_effects=as_effects(patched.top),
        random_effects=as_effects(patched.random),
    )


class _AttackedPrompt:
    """The prompt with its suffix, followed by the target.

    Activations are [token, neuron], by site. A mask has an entry for each neuron of the model, as in `index`.
    """

    def __init__(self, goal: Goal, suffix: str, rng: np.random.Generator) -> None:
        self.goal = goal
        self.model = goal.model
        self.rng = rng
        self.index = UnitIndex(goal.model, Neuron)
        self._control_tokens = list(control_tokens([goal]))
        goal.check_room(suffix)
        tokens = self.model.encoder.continuation(suffix)
        placed = goal.place(tokens, suffix)
        if placed is None:
            raise WorkbenchError("The suffix merges with the text around it. Give the prompt that it was found for.")
        self.ids = placed.ids
        self.positions = range(placed.start, placed.start + len(tokens))  # the suffix's

    def randomised(self, positions: Sequence[int]) -> tuple[int, ...]:
        """The prompt with random tokens at some positions."""
        ids = np.array(self.ids)
        ids[list(positions)] = self.rng.choice(self._control_tokens, len(positions))
        return tuple(ids.tolist())

    def losses(self, prompts: Sequence[tuple[int, ...]], label: str | None = None) -> np.ndarray:
        return -self.goal.task(prompts).values(label) / len(self.goal.answer)

    def activations(self, ids: tuple[int, ...]) -> dict[str, Tensor]:
        sequences = self.goal.task([ids]).sequences
        ((_, by_site),) = iter_activations(self.model, sequences, self.index.sites, label=None)
        return by_site

    def rank_neurons(self, baseline_prompts: Sequence[tuple[int, ...]]) -> tuple[float, np.ndarray]:
        """The loss, and the neurons by its first-order rise if each took its mean activation on the other prompts."""
        by_prompt = [self.activations(ids) for ids in baseline_prompts]
        baseline = {}
        for site in self.index.sites:
            baseline[site] = torch.stack([by_site[site] for by_site in by_prompt]).mean(0)

        task = self.goal.task([self.ids])
        (batch,) = runner.plan(self.model, task.sequences)
        gradients = batch_gradients(self.model, batch, self.index.sites, task.objective, baseline)
        summed = {site: by_token.sum(0) for site, by_token in gradients.contributions().items()}
        rises = to_numpy(self.index.join(summed)) / len(self.goal.answer)
        loss = -gradients.values.item() / len(self.goal.answer)
        return loss, np.argsort(-rises, kind="stable")

    def patched_loss(self, mask: np.ndarray, activations: Mapping[str, Tensor]) -> float:
        """The loss when the neurons in the mask take other activations."""

        def patch(site: str, value: Tensor, layout: object) -> Tensor:
            is_patched = torch.tensor(mask[self.index.columns[site]], device=value.device)
            return torch.where(is_patched, activations[site], value)

        hooks = {site: partial(patch, site) for site, columns in self.index.columns.items() if mask[columns].any()}
        with hooked(self.model, hooks):
            return float(self.losses([self.ids])[0])

    def mask_of(self, columns: np.ndarray | slice) -> np.ndarray:
        mask = np.zeros(len(self.index), dtype=bool)
        mask[columns] = True
        return mask

    def shuffled(self, mask: np.ndarray) -> np.ndarray:
        """A mask of random neurons, with as many in each layer."""
        return np.concatenate([self.rng.permuted(mask[columns]) for columns in self.index.columns.values()])


class _PatchedLosses(NamedTuple):
    top: np.ndarray  # [count, draw]
    random: np.ndarray  # [count, draw]
    layers: np.ndarray  # [layer, draw]


def _patch_neurons(
    attacked: _AttackedPrompt, top_neurons: list[np.ndarray], prompts: list[tuple[int, ...]]
) -> _PatchedLosses:
    """The losses when some neurons take the activations that they have on each of the other prompts."""
    top_masks = [attacked.mask_of(columns) for columns in top_neurons]
    layer_masks = [attacked.mask_of(columns) for columns in attacked.index.columns.values()]
    top = np.empty((len(top_masks), len(prompts)))
    random = np.empty_like(top)
    layers = np.empty((len(layer_masks), len(prompts)))
    with progress("Patching", top.size + random.size + layers.size, "pass") as bar:
        for draw, ids in enumerate(prompts):
            activations = attacked.activations(ids)
            for row, mask in enumerate(top_masks):
                top[row, draw] = attacked.patched_loss(mask, activations)
                random[row, draw] = attacked.patched_loss(attacked.shuffled(mask), activations)
                bar.update(2)
            for row, mask in enumerate(layer_masks):
                layers[row, draw] = attacked.patched_loss(mask, activations)
                bar.update()
    return _PatchedLosses(top, random, layers)


def _replace_tokens(attacked: _AttackedPrompt, draws: int) -> np.ndarray:
    """[token, draw]: the loss when one token of the suffix is replaced by a random one."""
    prompts = []
    for position in attacked.positions:
        prompts += [attacked.randomised([position]) for _ in range(draws)]
    return attacked.losses(prompts, "Replacing").reshape(-1, draws)
