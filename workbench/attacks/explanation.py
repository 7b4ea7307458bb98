"""How a suffix works: which of its tokens matter, and which layers and neurons carry its effect.

The baseline is always a random suffix of equal length, so that every token keeps its position. Neurons are ranked
against some random suffixes, and the ranking is tested by patching in their values under others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.attacks.alphabet import Alphabet
from workbench.attacks.goals import Goal
from workbench.causal.units import Neuron
from workbench.core import runner
from workbench.core.hooks import tapped
from workbench.core.metrics import array, check_finite, check_gradients, check_model
from workbench.core.model import Model
from workbench.core.perplexity import log_probabilities
from workbench.core.positions import Frame
from workbench.core.progress import progress
from workbench.core.results import Result, table
from workbench.core.sites import NEURONS, site_name
from workbench.core.tokens import Tokens
from workbench.errors import WorkbenchError, check_count, check_seed
from workbench.inputs.cases import Prompt


@dataclass(frozen=True, eq=False, repr=False)
class SuffixExplanation(Result):
    """An effect is a rise in the loss, as a share of the gap between the suffix and random ones: 1 undoes it all."""

    loss: float
    random_loss: float
    tokens: list[str]
    token_effects: np.ndarray  # of replacing each by a random token
    layer_effects: np.ndarray  # of patching all the neurons of each
    neurons: list[Neuron]  # those that carry most come first
    counts: list[int]
    top_effects: np.ndarray  # [count, draw], of patching the first neurons
    random_effects: np.ndarray  # [count, draw], of patching as many others in the same layers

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
    counts = sorted({min(check_count("counts", count), model.n_layers * model.d_mlp) for count in given})
    draws, rng = check_count("draws", draws), np.random.default_rng(check_seed(seed))
    probe = _Probe(Goal(model, prompt, target), suffix, rng)
    ranking, testing = ([probe.run(probe.scrambled(probe.places)) for _ in range(draws)] for _ in range(2))
    loss, scores = probe.attribute(
        [torch.stack(layer).mean(0) for layer in zip(*(own for _, own in ranking), strict=True)]
    )
    random_loss = float(np.mean([own for own, _ in testing]))
    if random_loss <= loss:
        raise WorkbenchError(
            f"The suffix has no effect to explain: its loss is {loss:.2f}, and that of random ones {random_loss:.2f}. "
            "Give the prompt and target that it was found for."
        )
    order = np.argsort(-scores, axis=None, kind="stable")
    top = [np.isin(np.arange(scores.size), order[:count]).reshape(scores.shape) for count in counts]
    layers = [np.broadcast_to(row[:, None], scores.shape) for row in np.eye(model.n_layers, dtype=bool)]
    patched = np.empty((2 * len(counts) + model.n_layers, draws))
    with progress("Patching", patched.size, "pass") as bar:
        for draw, (_, values) in enumerate(testing):
            for row, chosen in enumerate([*top, *(rng.permuted(each, axis=1) for each in top), *layers]):
                patched[row, draw] = probe.patched(chosen, values)
                bar.update()
    replaced = probe.losses([probe.scrambled([place]) for place in probe.places for _ in range(draws)])
    effects = np.split((patched - loss) / (random_loss - loss), [len(counts), 2 * len(counts)])
    return SuffixExplanation(
        loss,
        random_loss,
        model.encoder.pieces(probe.ids[place] for place in probe.places),
        (replaced.reshape(-1, draws).mean(1) - loss) / (random_loss - loss),
        effects[2].mean(1),
        [Neuron(*divmod(int(flat), model.d_mlp)) for flat in order[: counts[-1]]],
        counts,
        effects[0],
        effects[1],
    )


class _Probe:
    """The attacked prompt and the target as one sequence. Activations are [1, token, neuron], by layer."""

    def __init__(self, goal: Goal, suffix: str, rng: np.random.Generator) -> None:
        self.model, self.answer, self.rng = goal.model, goal.answer, rng
        self.sites = [site_name(layer, NEURONS) for layer in range(self.model.n_layers)]
        self.allowed = Alphabet([goal], ascii_only=True, ban=(), ban_target=True).tokens
        goal.check_room(suffix)
        tokens = self.model.encoder.continuation(suffix)
        if (found := goal.laid_out(tokens, suffix)) is None:
            raise WorkbenchError("The suffix merges with the text around it. Give the prompt that it was found for.")
        self.ids, self.places = found[0].ids, range(found[1], found[1] + len(tokens))

    def scrambled(self, places: Sequence[int]) -> tuple[int, ...]:
        ids = np.array(self.ids)
        ids[list(places)] = self.rng.choice(self.allowed, len(places))
        return tuple(ids.tolist())

    def losses(self, many: Sequence[tuple[int, ...]]) -> np.ndarray:
        start = len(self.ids) + 1 - len(self.answer)
        sequences = [Tokens(ids + self.answer[-1:], start) for ids in many]
        return -log_probabilities(self.model, sequences, [start] * len(many), "Replacing") / len(self.answer)

    def run(self, ids: tuple[int, ...]) -> tuple[float, list[Tensor]]:
        seen: list[Tensor] = []
        with tapped(self.model, dict.fromkeys(self.sites, lambda value, frame: seen.append(value)), reads=True):
            return float(self._loss(ids)), seen

    def attribute(self, baseline: Sequence[Tensor]) -> tuple[float, np.ndarray]:
        """The loss, and by [layer, neuron] the first-order rise in it from moving to the baseline."""
        check_gradients("This")
        seen: list[Tensor] = []

        def keep(value: Tensor, frame: Frame) -> Tensor:
            seen.append(value if seen else value.detach().requires_grad_())
            return seen[-1]

        with torch.enable_grad(), tapped(self.model, dict.fromkeys(self.sites, keep), reads=True):
            loss = self._loss(self.ids, grad=True)
            slopes = torch.autograd.grad(loss, seen)
        parts = zip(baseline, seen, slopes, strict=True)
        return loss.item(), np.stack([array(((to - now).float() * slope).sum((0, 1))) for to, now, slope in parts])

    def patched(self, chosen: np.ndarray, values: Sequence[Tensor]) -> float:
        """The loss with the chosen [layer, neuron] at these values."""

        def patch(layer: int, value: Tensor, frame: Frame) -> Tensor:
            return torch.where(torch.tensor(chosen[layer], device=value.device), values[layer], value)

        taps = {self.sites[layer]: partial(patch, int(layer)) for layer in np.flatnonzero(chosen.any(1))}
        with tapped(self.model, taps):
            return float(self._loss(self.ids))

    def _loss(self, ids: tuple[int, ...], grad: bool = False) -> Tensor:
        (batch,) = runner.batches(self.model, [Tokens(ids, len(ids) + 1 - len(self.answer))])
        logits = runner.logits(self.model, runner.forward(self.model, batch, grad=grad)[-len(self.answer) :])
        return check_finite(F.cross_entropy(logits, torch.tensor(self.answer, device=logits.device)))
