"""Which components matter: first by their gradients, then by learning an order whose leaders match the model."""

import math
import random

import torch
from torch import Tensor

from workbench.circuits.contrast import Contrast, Reference
from workbench.circuits.masks import Masked
from workbench.core.packing import Batch
from workbench.core.tensors import check_finite
from workbench.support.progress import progress

STEP_CASES = 8
RATE, SOFTNESS = 0.1, 0.5  # in units of log rank
CANDIDATES = 32  # times the size; the others stay outside


def mean_scores(masked: Masked, cases: Contrast) -> Tensor:
    def work(batch: Batch, reference: Reference) -> Tensor:
        with torch.enable_grad():
            return masked.scores(cases.task, batch, reference)

    total = torch.zeros(len(masked))
    for _, scores in cases.run(work, "Scoring the components"):
        total += scores
    return total / len(cases.task)


def learn_order(masked: Masked, cases: Contrast, order: Tensor, size: int, steps: int, seed: int) -> Tensor:
    """Each step keeps the k leaders, for a random k near `size`, and lowers each case's squared error.

    So overshooting costs as much as falling short. The forward pass uses the real circuit, and the gradient passes
    straight through to the components near its boundary.
    """
    count, rng = min(CANDIDATES * size, len(order)), random.Random(seed)
    full = torch.tensor(cases.task.values(), dtype=torch.float32)
    merit = (-torch.arange(1.0, count + 1).log()).requires_grad_()
    optimiser = torch.optim.Adam([merit], RATE)
    with progress("Learning the circuit", steps, "step") as bar:
        for step in range(steps):
            rows = rng.sample(range(len(full)), min(STEP_CASES, len(full)))
            part, k = cases.subset(rows), min(max(round(size * 2 ** rng.uniform(-1, 1)), 1), count)
            mask = torch.zeros(len(masked))
            mask[order[merit.detach().topk(k).indices]] = 1

            def work(
                batch: Batch, reference: Reference, part: Contrast = part, rows: list[int] = rows, mask: Tensor = mask
            ) -> Tensor:
                with torch.enable_grad():
                    errors = (
                        masked.values(part.task, batch, reference, mask.requires_grad_()).cpu() - full[rows][batch.rows]
                    )
                    return torch.autograd.grad(errors.square().sum(), mask)[0][order[:count]]

            slopes = check_finite(torch.stack([each for _, each in part.run(work)]).sum(0))
            soft = ((merit.detach() - merit.detach().topk(k).values[-1]) / SOFTNESS).sigmoid()
            near = soft * (1 - soft)
            merit.grad = near * (slopes - (near * slopes).sum() / near.sum())
            optimiser.param_groups[0]["lr"] = RATE * math.cos(math.pi / 2 * step / steps)
            optimiser.step()
            bar.update()
    return torch.cat([order[merit.detach().argsort(descending=True, stable=True)], order[count:]])
