"""Least squares on one linear map: which inputs can be removed, and how the other weights then compensate.

With inputs X, the Gram matrix H = XᵀX and weights W, removing the inputs g and refitting the rest costs a squared error
of tr(W_g ([H⁻¹]_gg)⁻¹ W_gᵀ). This is the Optimal Brain Surgeon's rule, in the structured form of ZipLM.
"""

import torch
from torch import Tensor

from workbench.core.precision import in_float64

# The prior on the original weights counts as this many tokens for each input. It keeps a short text from overfitting.
PRIOR = 0.5  # for the refit after heads are removed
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


def elimination_costs(weight: Tensor, gram: Tensor, count: int, factors: Tensor | None = None) -> Tensor:
    """Score each input: remove the cheapest, refit, and repeat `count` times.

    An input's score is the total error once it is removed; a survivor is scored as if it went next. So the k lowest
    scores are the greedy choice for any k up to `count`. Two copies of one input each look free, but only one goes.
    Each input's cost is multiplied by its entry in `factors`.
    """
    full = inverse(gram)
    weight = weight.to(full).T.contiguous()  # [input, output]
    diagonal = full.diagonal().clone()
    taken = full.new_zeros(count, len(full))  # the inverse now is full − takenᵀ taken
    scores, gone = full.new_zeros(len(full)), torch.zeros(len(full), dtype=torch.bool, device=full.device)
    spent = full.new_zeros(())
    for step in range(count + 1):
        diagonal[gone] = 1
        costs = torch.linalg.vector_norm(weight, dim=1).square() / diagonal
        costs = costs if factors is None else costs * factors
        scores = torch.where(gone, scores, spent + costs)
        if step == count:
            break
        cheapest = int(costs.masked_fill(gone, torch.inf).argmin())
        root = diagonal[cheapest].sqrt()
        taken[step] = (full[cheapest] - taken[:step, cheapest] @ taken[:step]) / root
        weight.addr_(taken[step], weight[cheapest] / root, alpha=-1)
        diagonal -= taken[step].square()
        gone[cheapest], spent = True, scores[cheapest].clone()
    return scores
