"""`wb.sparsify`: zeros in the blocks' matrices. Each layer is calibrated on the sparse ones before it."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd
import torch
from torch import Tensor

from workbench.core.anatomy import matrix
from workbench.core.precision import in_float64
from workbench.core.sites import LINEAR_INPUTS
from workbench.core.workers import check_same_inputs
from workbench.inputs.text import Text
from workbench.loading.model import Model
from workbench.loading.weights import attach_report, check_stock_weights, copy_model
from workbench.measure.windows import count_tokens, take
from workbench.pruning.calibration import Calibration, describe_calibration
from workbench.pruning.layerwise import ResidualStreams, disk_store
from workbench.pruning.refit import check_enough
from workbench.pruning.second_order import inverse
from workbench.support.errors import WorkbenchError, check_choice, check_number, check_seed
from workbench.support.progress import progress
from workbench.support.results import Result

Pattern = float | Literal["2:4"]
METHODS = ("sparsegpt", "wanda", "magnitude")
BLOCK, DAMPING = 128, 0.01  # SparseGPT's published settings


@dataclass(frozen=True, eq=False, repr=False)
class Sparsity(Result):
    """What `wb.sparsify` did. It is the new model's `report`."""

    sparsity: Pattern
    method: str
    zeros: list[float]  # for each layer, the fraction of its matrices' entries that are zero
    calibration_tokens: int
    own_text: bool
    seed: int

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"layer": range(len(self.zeros)), "zeros": self.zeros})

    def __repr__(self) -> str:
        pattern = "two of every four" if self.sparsity == "2:4" else "unstructured"
        return (
            f"Zeroed {sum(self.zeros) / len(self.zeros):.1%} of the blocks' matrices ({pattern}) by {self.method}, "
            f"seed {self.seed}. {describe_calibration(self.calibration_tokens, self.own_text)}\n"
            "Zeros alone save neither bytes nor time: that takes a sparse format and a kernel for it."
        )


def sparsify(
    model: Model,
    sparsity: Pattern = 0.5,
    *,
    method: Literal["sparsegpt", "wanda", "magnitude"] = "sparsegpt",
    calibration: Text | None = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
) -> Model:
    """A new model with a fraction of its attention and MLP weights set to zero, or with "2:4", two of every four.

    The tensors keep their size, so the model is neither smaller nor faster; `wb.prune` makes one that is. It is
    calibrated as `wb.prune` is.
    """
    check_stock_weights(model)
    check_choice("method", method, METHODS)
    widths = [matrix(group[0]).shape[1] for group in model.anatomy.linears(0)]
    sparsity = checked_pattern(sparsity)
    check_widths(sparsity, widths)
    origin = Calibration(model, calibration, seed := check_seed(seed))
    limit = origin.limit(calibration_tokens, max(widths))
    if method == "sparsegpt":
        check_enough(take(origin.given() if origin.domains else origin.windows(), limit), max(widths), "choose 'wanda'")
    windows = [] if method == "magnitude" else take(origin.windows(), limit)
    check_same_inputs(model, sparsity, method, windows)

    sparse, zeros = copy_model(model), []
    with disk_store() as store, progress("Sparsifying", model.n_layers, "layer") as bar:
        streams = ResidualStreams(sparse, windows, store, "sparse")
        for layer in range(model.n_layers):
            groups = sparse.anatomy.linears(layer)
            grams = streams.grams(LINEAR_INPUTS) if windows else [None] * len(groups)
            for group, gram in zip(groups, grams, strict=True):
                _thin([matrix(linear) for linear in group], gram, method, sparsity)
            weights = [matrix(linear) for group in groups for linear in group]
            zeros.append(1 - sum(int(w.count_nonzero()) for w in weights) / sum(w.numel() for w in weights))
            streams.step()
            bar.update()
    report = Sparsity(sparsity, method, zeros, count_tokens(windows), calibration is None, seed)
    return attach_report(sparse, model, "sparsified", report, origin.sketch() if windows else None)


def checked_pattern(sparsity: Pattern) -> Pattern:
    if sparsity == "2:4":
        return "2:4"
    if isinstance(sparsity, str) or not 0 < check_number("sparsity", sparsity) < 1:
        raise WorkbenchError(f"sparsity is the share to zero, between 0 and 1, or '2:4'; not {sparsity!r}.")
    return float(sparsity)


def check_widths(sparsity: Pattern | None, widths: list[int]) -> None:
    if sparsity == "2:4" and (odd := [width for width in widths if width % 4]):
        raise WorkbenchError(f"2:4 needs widths that 4 divides, not {odd[0]}. Prune to one, or give a share to zero.")


def _thin(weights: list[Tensor], gram: Tensor | None, method: str, sparsity: Pattern) -> None:
    """Zero weights in place, in [output, input] matrices that all read the same input."""
    if gram is None:
        for weight in weights:
            weight[_lowest(weight.abs().float(), sparsity)] = 0
    elif method == "wanda":  # Sun et al., 2024: weights compete within their row
        for weight in weights:
            weight[_lowest(weight.abs() * gram.diagonal().sqrt(), sparsity, by_row=True)] = 0
    else:
        ridge = DAMPING * float(gram.diagonal().mean()) or 1.0
        exact = in_float64(gram)
        root = torch.linalg.cholesky(inverse(exact + ridge * torch.eye(len(gram), device=exact.device))).T
        for weight in weights:
            weight.copy_(sparsegpt(weight, root.float().to(weight.device), sparsity))


def _lowest(scores: Tensor, sparsity: Pattern, by_row: bool = False) -> Tensor:
    """A mask of the lowest scores. It selects an exact number of them, even when scores tie."""
    rows = scores.reshape(-1, 4 if sparsity == "2:4" else scores.shape[1] if by_row else scores.numel())
    count = 2 if sparsity == "2:4" else round(sparsity * rows.shape[1])
    chosen = rows.topk(count, largest=False, sorted=False).indices
    return torch.zeros_like(rows, dtype=torch.bool).scatter_(1, chosen, True).view(scores.shape)


def sparsegpt(weight: Tensor, root: Tensor, sparsity: Pattern) -> Tensor:
    """Frantar and Alistarh, 2023: go through the inputs in order, and let the later ones make up for each zero.

    `root` is the upper Cholesky factor of the inverse Gram matrix. Its row i says how input i's error spreads.
    """
    columns = weight.T.to(torch.float32, copy=True, memory_format=torch.contiguous_format)  # [input, output]
    scale, ahead = root.diagonal()[:, None], 4 if sparsity == "2:4" else BLOCK
    for start in range(0, len(columns), BLOCK):
        end = min(start + BLOCK, len(columns))
        errors = torch.zeros_like(columns[start:end])
        for index in range(start, end):
            if index % ahead == 0:
                span = slice(index, index + ahead)
                mask = _lowest((columns[span] / scale[span]).abs().T, sparsity).T
            gone = mask[index % ahead]
            errors[index - start] = columns[index] * gone / scale[index]
            columns[index + 1 : end].addr_(root[index, index + 1 : end], errors[index - start], alpha=-1)
            columns[index].masked_fill_(gone, 0)
        columns[end:].addmm_(root[start:end, end:].T, errors, alpha=-1)
    return columns.T
