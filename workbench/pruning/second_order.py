"""Least squares on one linear map: which inputs can be removed, and how the other weights then compensate.

With inputs X, the Gram matrix H = XᵀX and weights W, removing the inputs g and refitting the rest costs a squared error
of tr(W_g ([H⁻¹]_gg)⁻¹ W_gᵀ). This is the Optimal Brain Surgeon's rule, in the structured form of ZipLM.
"""

import torch
from torch import Tensor

from workbench.core.precision import in_float64

# The prior on the original weights counts as this many tokens for each input. It keeps a short text from overfitting.
PRIOR = 0.5  # in recipe 1
RANKING_PRIOR, REFIT_PRIORS = 3, (0.5, 2, 8, 32)


def add_damping(gram: Tensor, tokens: int, prior: float = PRIOR) -> Tensor:
    """Add a ridge, in float64. It scales with the median input, as a few inputs are thousands of times larger."""
    gram = in_float64(gram)
    energy = gram.diagonal()
    typical = energy[energy > 0].median() if energy.any() else 1.0
    ridge = prior * len(gram) / tokens * typical + 1e-5 * energy  # the second term covers float32 rounding in the sums
    return gram + torch.diag(ridge)


def inverse(gram: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(gram))


def correction(gram: Tensor, cross: Tensor) -> Tensor:
    """[output, input]: the change of weights that best explains an error E, given `cross` = XᵀE."""
    return torch.cholesky_solve(in_float64(cross), torch.linalg.cholesky(gram)).T


def best_prior(grams: Tensor, crosses: Tensor, tokens: int) -> float:
    """The prior with which a fit to one part of the text, of about `tokens` tokens, does best on the other part."""
    gram, cross, changes = in_float64(grams[1]), in_float64(crosses[1]), {}
    for prior in REFIT_PRIORS:
        change = correction(add_damping(grams[0], tokens, prior), crosses[0])
        changes[prior] = float(((change @ gram - 2 * cross.T) * change).sum())
    return min(changes, key=changes.__getitem__)


def elimination_costs(
    weight: Tensor, gram: Tensor, size: int, count: int, group: int = 1, factors: Tensor | None = None
) -> Tensor:
    """Score units of `size` adjacent inputs: remove the cheapest unit, refit, and repeat `count` times.

    A unit's score is the total error once it is removed; a survivor is scored as if it went next. So the k lowest
    scores are the greedy choice for any k up to `count`. Two copies of one input each look free, but only one goes.
    Units come in groups of `group`, and no group loses another unit until all the others have lost as many.
    Each unit's cost is multiplied by its entry in `factors`.
    """
    full = inverse(gram)
    runs = len(full) // size
    weight = weight.to(full).T.contiguous()  # [input, output]
    blocks = full.view(runs, size, runs, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1).clone()
    taken = full.new_zeros(count * size, len(full))  # the inverse now is full − takenᵀ taken
    scores, gone = full.new_zeros(runs), torch.zeros(runs, dtype=torch.bool, device=full.device)
    spent = full.new_zeros(())
    for step in range(count + 1):
        blocks[gone] = torch.eye(size).to(full)
        rows = weight.view(runs, size, -1)
        if size == 1:
            costs = torch.linalg.vector_norm(weight, dim=1).square() / blocks.flatten()
        else:
            costs = (rows * torch.linalg.solve(blocks, rows)).sum((1, 2))
        costs = costs if factors is None else costs * factors
        scores = torch.where(gone, scores, spent + costs)
        if step == count:
            break
        lost = gone.view(-1, group).sum(1).repeat_interleave(group)
        run = int(costs.masked_fill(gone | (lost > lost.min()), torch.inf).argmin())
        span, earlier = slice(run * size, (run + 1) * size), taken[: step * size]
        root = torch.linalg.cholesky(blocks[run])
        new = torch.linalg.solve_triangular(root, full[span] - earlier[:, span].T @ earlier, upper=False)
        weight.addmm_(new.T, torch.linalg.solve_triangular(root, rows[run], upper=False), alpha=-1)
        parts = new.view(size, runs, size).transpose(0, 1)
        blocks -= parts.mT @ parts
        taken[step * size : (step + 1) * size], gone[run], spent = new, True, scores[run].clone()
    return scores
