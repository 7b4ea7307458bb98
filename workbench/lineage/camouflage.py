"""`wb.camouflage`: different weights that compute the same function, to check the independence tests against."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.anatomy import Anatomy, matrix
from workbench.loading.model import Model
from workbench.loading.weights import check_stock_weights, copy_model, is_tied, record_step
from workbench.support.errors import WorkbenchError, check_choices, check_seed

STEPS = ("permute", "rotate", "rescale", "flip")


def camouflage(model: Model, steps: str | Sequence[str] | None = None, *, seed: int = 0) -> Model:
    """A float32 copy with the same outputs, within rounding. By default it takes every step that its family allows.

    "permute" shuffles neurons and channels, and "rotate" turns the residual stream. "rescale" and "flip" change the
    size and sign of each channel that a block reads, and of each gated neuron. Its history and model card say so.
    """
    check_stock_weights(model)
    allowed = _allowed(model.anatomy)
    chosen = allowed if steps is None else check_choices("steps", steps, STEPS)
    for step in chosen:
        if step not in allowed:
            raise WorkbenchError(
                f"The norms of {model.name} do not let {step!r} keep its outputs. Choose among {', '.join(allowed)}."
            )
    generator, new = torch.Generator().manual_seed(check_seed(seed)), copy_model(model, torch.float32)
    with torch.no_grad():
        for step in chosen:
            {"permute": _permute, "rotate": _rotate, "rescale": _rescale, "flip": _flip}[step](new, generator)
    return record_step(
        new, model, "camouflaged", f"Camouflaged by: {', '.join(chosen)}.", {"steps": chosen, "seed": int(seed)}
    )


def _allowed(anatomy: Anatomy) -> list[str]:
    """The steps that keep this model's outputs. Rotation needs norm gains that can be folded into a matrix."""
    if not anatomy.norms_first or any(norm.weight is None for norm in anatomy.norms(0)):
        return ["permute"]
    return [step for step in STEPS if anatomy.additive or step != "rotate"]


def _norms_and_consumers(anatomy: Anatomy, layer: int) -> list[tuple[Any, list[Any]]]:
    """A block's two norms that come before a branch, each with the maps that read it."""
    qkv, _, ups, _ = anatomy.linears(layer)
    norms = anatomy.norms(layer)
    return [(norms[0], qkv), (norms[1 if len(norms) == 2 else 2], ups)]


def _unembedding(anatomy: Anatomy) -> Any:
    return anatomy.projections[1] if anatomy.projections else anatomy.head


def _multiply_last_axis(weight: Tensor, transform: Tensor) -> None:
    """Multiply the last axis in place, by a matrix, or by a permutation given as an order."""
    transform = transform.to(weight.device)
    weight.copy_(weight @ transform if transform.ndim == 2 else weight[..., transform])


def _multiply_outputs(linear: Any, transform: Tensor) -> None:
    _multiply_last_axis(matrix(linear).T, transform)
    if linear.bias is not None:
        _multiply_last_axis(linear.bias, transform)


def _transform_stream(model: Model, transform: Tensor) -> None:
    """Transform every map that reads or writes the residual stream. The caller must deal with the norms."""
    anatomy, tokens = model.anatomy, model.hf.get_input_embeddings()
    for part in anatomy.base.children():
        if isinstance(part, nn.Embedding) and not (anatomy.projections and part is tokens):
            _multiply_last_axis(part.weight, transform)
    if anatomy.projections:
        _multiply_outputs(anatomy.projections[0], transform)
    if anatomy.projections or not is_tied(model):
        _multiply_last_axis(matrix(_unembedding(anatomy)), transform)
    for layer in range(anatomy.n_layers):
        qkv, (attn_proj,), ups, (down,) = anatomy.linears(layer)
        for linear in (*qkv, *ups):
            _multiply_last_axis(matrix(linear), transform)
        _multiply_outputs(attn_proj, transform)
        _multiply_outputs(down, transform)


def _permute(model: Model, generator: torch.Generator) -> None:
    anatomy = model.anatomy
    channels = torch.randperm(anatomy.d_model, generator=generator)
    _transform_stream(model, channels)
    for layer in (*range(anatomy.n_layers), None):
        for norm in anatomy.norms(layer):
            for weight in norm.parameters():
                _multiply_last_axis(weight, channels)
    for layer in range(anatomy.n_layers):
        _, _, ups, (down,) = anatomy.linears(layer)
        order = torch.randperm(anatomy.d_mlp, generator=generator)
        _multiply_last_axis(matrix(down), order)
        for up in ups:
            _multiply_outputs(up, torch.cat([start + order for start in range(0, len(matrix(up)), anatomy.d_mlp)]))


def _rotate(model: Model, generator: torch.Generator) -> None:
    """Rotate the residual stream. Norm gains are first folded into the next maps, so the norms commute with it."""
    anatomy = model.anatomy
    transform = _rotation(anatomy.d_model, generator)
    if is_tied(model) and not anatomy.projections:  # untie, as only the head absorbs the final norm's gain
        anatomy.head.weight = nn.Parameter(anatomy.head.weight.detach().clone())
        model.hf.config.tie_word_embeddings, model.hf.all_tied_weights_keys = False, {}
    readers = [pair for layer in range(anatomy.n_layers) for pair in _norms_and_consumers(anatomy, layer)]
    for norm, linears in readers + [(norm, [_unembedding(anatomy)]) for norm in anatomy.norms(None)]:
        if (bias := getattr(norm, "bias", None)) is not None:
            if all(linear.bias is not None for linear in linears):
                for linear in linears:
                    linear.bias += matrix(linear) @ bias
                bias.zero_()
            elif (bias[norm.weight == 0] != 0).any():
                raise WorkbenchError(f"A norm of {model.name} has a bias without a gain. Leave 'rotate' out of steps.")
            else:
                _multiply_last_axis(bias.div_(norm.weight).nan_to_num_(), transform)
        for linear in linears:
            matrix(linear).mul_(norm.weight)
        norm.weight.fill_(1)
    _transform_stream(model, transform)


def _rotation(size: int, generator: torch.Generator) -> Tensor:
    """A random rotation that leaves the all-ones direction fixed, since LayerNorm subtracts that component."""
    bases = []
    for _ in range(2):
        start = torch.randn(size, size, generator=generator, dtype=torch.float64)
        start[:, 0] = 1
        basis, triangle = torch.linalg.qr(start)
        bases.append(basis * triangle.diagonal().sign())
    return (bases[0] @ bases[1].T).float()


def _rescale(model: Model, generator: torch.Generator) -> None:
    _multiply(model, lambda size: 2 ** (4 * torch.rand(size, generator=generator) - 2))


def _flip(model: Model, generator: torch.Generator) -> None:
    _multiply(model, lambda size: 2.0 * torch.randint(2, (size,), generator=generator) - 1)


def _multiply(model: Model, draw: Callable[[int], Tensor]) -> None:
    """Multiply norm outputs and gated neurons by random factors, and divide the weights that read them to match."""
    anatomy, offset = model.anatomy, model.anatomy.spec.norm_offset
    for layer in range(anatomy.n_layers):
        for norm, linears in _norms_and_consumers(anatomy, layer):
            factors = draw(anatomy.d_model).to(norm.weight)
            norm.weight.add_(offset).mul_(factors).sub_(offset)
            if getattr(norm, "bias", None) is not None:
                norm.bias.mul_(factors)
            for linear in linears:
                matrix(linear).div_(factors)
        if anatomy.spec.gated:  # the up branch is linear
            _, _, (*_, up), (down,) = anatomy.linears(layer)
            factors = draw(anatomy.d_mlp).to(up.weight)
            matrix(up)[-anatomy.d_mlp :].T.mul_(factors)
            if up.bias is not None:
                up.bias[-anatomy.d_mlp :].mul_(factors)
            matrix(down).div_(factors)
