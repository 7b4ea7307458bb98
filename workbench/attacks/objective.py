"""How near a suffix brings each model to its target: exact scores, and a gradient to propose edits from."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from torch import Tensor

from workbench.attacks.alphabet import Alphabet
from workbench.attacks.goals import Goal, Suffix
from workbench.core import runner
from workbench.core.metrics import check_finite, check_gradients
from workbench.core.tokens import Tokens


class Scored(NamedTuple):
    suffix: Suffix
    loss: float  # the target's mean cross-entropy, averaged over the goals
    right: bool  # whether every target token is the likeliest, given those before it


class OutOfTime(Exception):
    pass


class Objective:
    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet, self.goals = alphabet, alphabet.goals
        self.deadline, self.evaluations = math.inf, 0
        self._ranked: dict[tuple[Suffix, int], Tensor] = {}

    def scores(self, suffixes: Sequence[Suffix]) -> list[Scored]:
        """Of those that fit, once each. They run as prefix trees, so an edit reuses all that comes before it."""
        suffixes = [suffix for suffix in dict.fromkeys(suffixes) if self.alphabet.fits(suffix)]
        means = torch.zeros(len(suffixes), 2, dtype=torch.float64)
        for goal in self.goals if suffixes else []:
            model, sequences = goal.model, [self._laid_out(goal, suffix)[0] for suffix in suffixes]
            for batch in runner.batches(model, sequences, cache=min(each.prompt_length for each in sequences) - 1):
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                nodes = torch.cat([path[-len(goal.answer) :] for path in batch.nodes])
                logits = runner.logits(model, runner.forward(model, batch)[nodes])
                answer = torch.tensor(goal.answer, device=logits.device)
                for row, own in zip(batch.rows, logits.split(len(answer)), strict=True):
                    parts = F.cross_entropy(own, answer), (own.argmax(1) != answer).sum()
                    means[row] += check_finite(torch.stack(parts)).cpu() / len(self.goals)
        self.evaluations += len(suffixes)
        return [Scored(suffix, loss, not wrong) for suffix, (loss, wrong) in zip(suffixes, means.tolist(), strict=True)]

    def promising(self, suffix: Suffix, count: int) -> Tensor:
        """[position, count]: the allowed tokens along which the loss falls most steeply, the steepest first."""
        if (suffix, count) not in self._ranked:
            allowed = torch.tensor(self.alphabet.tokens)
            slopes = sum(F.normalize(self.gradient(goal, suffix), dim=1)[:, allowed] for goal in self.goals)
            self._ranked = {(suffix, count): allowed[(-torch.as_tensor(slopes)).topk(min(count, len(allowed))).indices]}
        return self._ranked[suffix, count]

    def gradient(self, goal: Goal, suffix: Suffix) -> Tensor:
        """[position, vocabulary]: of the loss by the one-hot suffix, up to the scale that some embeddings apply."""
        check_gradients("The search")
        model, (sequence, start), embedded = goal.model, self._laid_out(goal, suffix), []

        def keep(module: torch.nn.Module, args: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[0]

        table = model.hf.get_input_embeddings()
        with torch.enable_grad(), table.register_forward_hook(keep):
            (batch,) = runner.batches(model, [sequence])
            logits = runner.logits(model, runner.forward(model, batch, grad=True)[-len(goal.answer) :])
            loss = F.cross_entropy(logits, torch.tensor(goal.answer, device=logits.device))
            slope = torch.autograd.grad(loss, embedded)[0][0, start : start + len(suffix)].float()
        with align_module_device(table):
            rows = table.weight.detach()
            # Normalising first keeps small gradients from vanishing in half precision.
            return check_finite(F.normalize(slope, dim=1).to(rows) @ rows.T).float().cpu()

    def _laid_out(self, goal: Goal, suffix: Suffix) -> tuple[Tokens, int]:
        found = goal.laid_out(suffix, self.alphabet.text(suffix))
        assert found is not None
        return found
