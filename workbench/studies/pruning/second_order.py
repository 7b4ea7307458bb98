"""Least squares on one linear map: which inputs can be removed, and how the other weights then compensate.

With inputs X, the Gram matrix H = XᵀX and weights W, removing the inputs g and refitting the rest costs a squared error
of tr(W_g ([H⁻¹]_gg)⁻¹ W_gᵀ). This is the Optimal Brain Surgeon's rule, in the structured form of ZipLM.

A ridge keeps a short text from overfitting. Its strength is a `prior`: the original weights count as much as that many
tokens for each input.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.toolkit import cross_products, in_float64

REFIT_PRIORS = (0.5, 2, 8, 32)  # those among which `best_prior` chooses


class NormalEquations(NamedTuple):
    """The sums from which an error E [token, output] is predicted from inputs X [token, input]."""

    gram: Tensor  # XᵀX
    cross: Tensor  # XᵀE


def normal_equations(inputs: Tensor, errors: Tensor) -> NormalEquations:
    if len(inputs) == 0:
        n_inputs, n_outputs = inputs.shape[1], errors.shape[1]
        return NormalEquations(inputs.new_zeros(n_inputs, n_inputs), inputs.new_zeros(n_inputs, n_outputs))
    return NormalEquations(cross_products(inputs, inputs), cross_products(inputs, errors))


def add_damping(gram: Tensor, tokens: int, prior: float) -> Tensor:
    """Add a ridge, in float64. It scales with the median input, as a few inputs are thousands of times larger."""
    gram = in_float64(gram)
    energy = gram.diagonal()
    typical = energy[energy > 0].median() if energy.any() else 1.0
    ridge = prior * len(gram) / tokens * typical + 1e-5 * energy  # the second term covers float32 rounding in the sums
    return gram + torch.diag(ridge)


def inverse(gram: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(gram))


def correction(equations: NormalEquations, tokens: int, prior: float) -> Tensor:
    """[output, input]: the change of weights that best explains the error, by ridge regression."""
    root = torch.linalg.cholesky(add_damping(equations.gram, tokens, prior))
    return torch.cholesky_solve(in_float64(equations.cross), root).T


def best_prior(fitting: NormalEquations, set_aside: NormalEquations, tokens: int) -> float:
    """The prior with which a fit to one part of the text, of about `tokens` tokens, does best on the other part."""
    gram, cross = in_float64(set_aside.gram), in_float64(set_aside.cross)

    def rise_in_error(prior: float) -> float:
        change = correction(fitting, tokens, prior)
        return float(((change @ gram - 2 * cross.T) * change).sum())

    return min(REFIT_PRIORS, key=rise_in_error)


def elimination_costs(weight: Tensor, gram: Tensor, count: int, factors: Tensor | None = None) -> Tensor:
    """Score each input: remove the cheapest, refit, and repeat `count` times.

    An input's score is the total error once it is removed; a survivor is scored as if it went next. So the k lowest
    scores are the greedy choice for any k up to `count`. Two copies of one input each look free, but only one goes.
    Each input's cost is multiplied by its entry in `factors`.
    """
    n_inputs = len(gram)
    first_inverse = inverse(gram)
    updates = first_inverse.new_zeros(count, n_inputs)  # the inverse now is first_inverse − updatesᵀ updates
    diagonal = first_inverse.diagonal().clone()  # of the inverse now
    weight = weight.to(first_inverse).T.contiguous()  # [input, output]
    is_gone = torch.zeros(n_inputs, dtype=torch.bool, device=first_inverse.device)
    scores = first_inverse.new_zeros(n_inputs)
    error_so_far = first_inverse.new_zeros(())
    for step in range(count + 1):
        diagonal[is_gone] = 1
        costs = torch.linalg.vector_norm(weight, dim=1).square() / diagonal
        if factors is not None:
            costs = costs * factors
        scores = torch.where(is_gone, scores, error_so_far + costs)
        if step == count:
            break

        cheapest = int(costs.masked_fill(is_gone, torch.inf).argmin())
        root = diagonal[cheapest].sqrt()
        updates[step] = (first_inverse[cheapest] - updates[:step, cheapest] @ updates[:step]) / root
        weight.addr_(updates[step], weight[cheapest] / root, alpha=-1)
        diagonal -= updates[step].square()
        is_gone[cheapest] = True
        error_so_far = scores[cheapest].clone()
    return scores
