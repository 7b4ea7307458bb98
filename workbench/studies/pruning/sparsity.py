"""`wb.sparsify`: zeros in the blocks' matrices. Each layer is calibrated on the sparse ones before it."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd
import torch
from torch import Tensor

from workbench import Model, WorkbenchError
from workbench.studies.pruning.calibration import Calibration, check_enough, describe_calibration, token_limit
from workbench.studies.pruning.layerwise import ResidualStreams, disk_store
from workbench.studies.pruning.second_order import inverse
from workbench.studies.pruning.texts import count_tokens
from workbench.toolkit import (
    Anatomy,
    Kind,
    Result,
    Text,
    Tokens,
    attach_report,
    check_choice,
    check_number,
    check_seed,
    check_stock_weights,
    copy_model,
    divisible,
    in_float64,
    matrix,
    progress,
    take,
)

Pattern = float | Literal["2:4"]
_METHODS = ("sparsegpt", "wanda", "magnitude")
_BLOCK, _DAMPING = 128, 0.01  # SparseGPT's published settings


@dataclass(frozen=True, eq=False, repr=False)
class Sparsity(Result):
    """What `wb.sparsify` did. It is the new model's `report`.

    Attributes:
        zeros: For each layer, the share of its matrices' entries that are zero.
    """

    sparsity: Pattern
    method: str
    zeros: list[float]
    calibration_tokens: int
    own_text: bool  # whether the model sampled the calibration text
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


@divisible
def sparsify(
    model: Model,
    sparsity: Pattern = 0.5,
    *,
    method: Literal["sparsegpt", "wanda", "magnitude"] = "sparsegpt",
    calibration: Text | None = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
) -> Model:
    """Set a fraction of a model's attention and MLP weights to zero, or with "2:4", two of every four. Returns a new
    model, whose `report` is a `Sparsity`.

    The tensors keep their size, so the model is neither smaller nor faster; `wb.prune` makes one that is. It is
    calibrated as `wb.prune` is.
    """
    check_stock_weights(model)
    check_choice("method", method, _METHODS)
    input_widths = [matrix(group[0]).shape[1] for group in Anatomy(model.hf).linears(0)]
    sparsity = check_pattern(sparsity)
    check_widths(sparsity, input_widths)
    seed = check_seed(seed)

    source = Calibration(model, calibration, seed)
    limit = token_limit(calibration_tokens, max(input_widths))
    if method == "sparsegpt":  # the user's text, if there is any, must be enough by itself
        available = source.user_windows() if source.domains else source.windows()
        check_enough(take(available, limit), max(input_widths), "choose 'wanda'")
    windows = [] if method == "magnitude" else take(source.windows(), limit)

    sparse = copy_model(model)
    zeros = _sparsify_in_place(sparse, sparsity, method, windows)
    report = Sparsity(
        sparsity=sparsity,
        method=method,
        zeros=zeros,
        calibration_tokens=count_tokens(windows),
        own_text=calibration is None,
        seed=seed,
    )
    return attach_report(sparse, model, "sparsified", report, source.sketch() if windows else None)


def check_pattern(sparsity: Pattern) -> Pattern:
    if sparsity == "2:4":
        return "2:4"
    if isinstance(sparsity, str) or not 0 < check_number("sparsity", sparsity) < 1:
        raise WorkbenchError(f"sparsity is the share to zero, between 0 and 1, or '2:4'; not {sparsity!r}.")
    return float(sparsity)


def check_widths(sparsity: Pattern | None, widths: list[int]) -> None:
    for width in widths:
        if sparsity == "2:4" and width % 4:
            raise WorkbenchError(
                f"2:4 needs widths that 4 divides, not {width}. Prune to one, or give a share to zero."
            )


def _sparsify_in_place(model: Model, sparsity: Pattern, method: str, windows: list[Tokens]) -> list[float]:
    """Returns each layer's share of zeros."""
    anatomy = Anatomy(model.hf)
    zeros = []
    with disk_store() as store, progress("Sparsifying", model.n_layers, "layer") as bar:
        streams = ResidualStreams(model, windows, store)
        for layer in range(model.n_layers):
            groups = []  # the [output, input] matrices that read one input
            weights = []
            for linears in anatomy.linears(layer):
                groups.append([matrix(linear) for linear in linears])
                weights += groups[-1]
            if method == "magnitude":
                for weight in weights:
                    weight[_lowest(weight.abs().float(), sparsity)] = 0
            else:
                zero_group = _zero_by_wanda if method == "wanda" else _zero_by_sparsegpt
                for group, gram in zip(groups, streams.grams(Kind.LINEAR_INPUTS), strict=True):
                    zero_group(group, gram, sparsity)
                streams.advance()
            n_nonzero = sum(int(weight.count_nonzero()) for weight in weights)
            zeros.append(1 - n_nonzero / sum(weight.numel() for weight in weights))
            bar.update()
    return zeros


def _zero_by_wanda(weights: list[Tensor], gram: Tensor, sparsity: Pattern) -> None:
    """Sun et al., 2024: weights compete within their row, by their size times that of their input."""
    for weight in weights:
        weight[_lowest(weight.abs() * gram.diagonal().sqrt(), sparsity, by_row=True)] = 0


def _zero_by_sparsegpt(weights: list[Tensor], gram: Tensor, sparsity: Pattern) -> None:
    ridge = _DAMPING * float(gram.diagonal().mean()) or 1.0  # the inputs may all be zero
    gram = in_float64(gram)
    damped = gram + ridge * torch.eye(len(gram), device=gram.device)
    root = torch.linalg.cholesky(inverse(damped)).T.float()
    for weight in weights:
        weight.copy_(sparsegpt(weight, root.to(weight.device), sparsity))


def _lowest(scores: Tensor, sparsity: Pattern, by_row: bool = False) -> Tensor:
    """A mask of the lowest scores. It selects an exact number of them, even when scores tie."""
    if sparsity == "2:4":
        groups = scores.reshape(-1, 4)
        count = 2
    else:
        groups = scores.reshape(-1, scores.shape[1] if by_row else scores.numel())
        count = round(sparsity * groups.shape[1])
    chosen = groups.topk(count, largest=False, sorted=False).indices
    return torch.zeros_like(groups, dtype=torch.bool).scatter_(1, chosen, True).view(scores.shape)


def sparsegpt(weight: Tensor, root: Tensor, sparsity: Pattern) -> Tensor:
    """Frantar and Alistarh, 2023: go through the inputs in order, and let the later ones make up for each zero.

    `root` is the upper Cholesky factor of the inverse Gram matrix. Its row i says how input i's error spreads.
    """
    columns = weight.T.to(torch.float32, copy=True, memory_format=torch.contiguous_format)  # [input, output]
    scale = root.diagonal()[:, None]
    mask_size = 4 if sparsity == "2:4" else _BLOCK  # the inputs whose zeros are chosen together
    for start in range(0, len(columns), _BLOCK):
        end = min(start + _BLOCK, len(columns))
        errors = torch.zeros_like(columns[start:end])
        for index in range(start, end):
            if index % mask_size == 0:
                span = slice(index, index + mask_size)
                mask = _lowest((columns[span] / scale[span]).abs().T, sparsity).T
            is_zeroed = mask[index % mask_size]
            errors[index - start] = columns[index] * is_zeroed / scale[index]
            columns[index + 1 : end].addr_(root[index, index + 1 : end], errors[index - start], alpha=-1)
            columns[index].masked_fill_(is_zeroed, 0)
        columns[end:].addmm_(root[start:end, end:].T, errors, alpha=-1)  # later blocks are corrected all at once
    return columns.T
