"""`wb.camouflage`: different weights that compute the same function, to check the independence tests against."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench import Model, WorkbenchError
from workbench.toolkit import (
    Anatomy,
    check_choices,
    check_seed,
    check_stock_weights,
    copy_model,
    is_tied,
    matrix,
    record_step,
)


def camouflage(model: Model, steps: str | Sequence[str] | None = None, *, seed: int = 0) -> Model:
    """Returns a float32 copy of the model with different weights and, within rounding, the same outputs. By default it
    takes every step that the model's family allows.

    "permute" shuffles neurons and channels, and "rotate" turns the residual stream. "rescale" and "flip" change the
    size and sign of each channel that a block reads, and of each gated neuron. Its history and model card say so.
    """
    check_stock_weights(model)
    allowed = _allowed_steps(Anatomy(model.hf))
    chosen = allowed if steps is None else check_choices("steps", steps, list(_STEPS))
    for step in chosen:
        if step not in allowed:
            raise WorkbenchError(
                f"The norms of {model.name} do not let {step!r} keep its outputs. Choose among {', '.join(allowed)}."
            )
    generator = torch.Generator().manual_seed(check_seed(seed))
    disguised = copy_model(model, torch.float32)
    with torch.no_grad():
        for step in chosen:
            _STEPS[step](disguised, generator)
    summary = f"Camouflaged by: {', '.join(chosen)}."
    return record_step(disguised, model, "camouflaged", summary, {"steps": chosen, "seed": int(seed)})


def _allowed_steps(anatomy: Anatomy) -> list[str]:
    """The steps that keep this model's outputs. Rotation needs norm gains that can be folded into a matrix."""
    if not anatomy.norms_first or any(norm.weight is None for norm in anatomy.norms(0)):
        return ["permute"]
    if not anatomy.additive:
        return ["permute", "rescale", "flip"]
    return list(_STEPS)


def _permute(model: Model, generator: torch.Generator) -> None:
    """Shuffles the channels of the residual stream, and the neurons of each block."""
    anatomy = Anatomy(model.hf)
    channel_order = torch.randperm(anatomy.d_model, generator=generator)
    _transform_stream(model, anatomy, channel_order)
    norms = anatomy.norms(None)
    for layer in range(anatomy.n_layers):
        norms += anatomy.norms(layer)
    for norm in norms:
        for weight in norm.parameters():
            _transform_last_axis(weight, channel_order)

    for layer in range(anatomy.n_layers):
        _, _, ups, (down,) = anatomy.linears(layer)
        neuron_order = torch.randperm(anatomy.d_mlp, generator=generator)
        _transform_last_axis(matrix(down), neuron_order)
        for up in ups:
            starts = range(0, len(matrix(up)), anatomy.d_mlp)  # a fused projection has two rows for each neuron
            _transform_outputs(up, torch.cat([start + neuron_order for start in starts]))


def _rotate(model: Model, generator: torch.Generator) -> None:
    """Rotates the residual stream. Norm gains are first folded into the next maps, so the norms commute with it."""
    anatomy = Anatomy(model.hf)
    rotation = _draw_rotation(anatomy.d_model, generator)
    if is_tied(model) and not anatomy.projections:  # untie, as only the head absorbs the final norm's gain
        anatomy.head.weight = nn.Parameter(anatomy.head.weight.detach().clone())
        model.hf.config.tie_word_embeddings = False
        model.hf.all_tied_weights_keys = {}

    inputs = []
    for layer in range(anatomy.n_layers):
        inputs += _block_inputs(anatomy, layer)
    for final_norm in anatomy.norms(None):
        inputs.append(_NormedInput(final_norm, [_unembedding(anatomy)]))
    for norm, readers in inputs:
        if getattr(norm, "bias", None) is not None:
            _move_bias(model, norm, readers, rotation)
        for reader in readers:
            matrix(reader).mul_(norm.weight)
        norm.weight.fill_(1)
    _transform_stream(model, anatomy, rotation)


def _move_bias(model: Model, norm: Any, readers: list[Any], rotation: Tensor) -> None:
    """Folds a norm's bias into the maps that read it. If they have no bias, it is rewritten for the rotated stream."""
    if all(reader.bias is not None for reader in readers):
        for reader in readers:
            reader.bias += matrix(reader) @ norm.bias
        norm.bias.zero_()
        return
    if (norm.bias[norm.weight == 0] != 0).any():
        raise WorkbenchError(f"A norm of {model.name} has a bias without a gain. Leave 'rotate' out of steps.")
    norm.bias.div_(norm.weight).nan_to_num_()  # as the gain will come after it
    _transform_last_axis(norm.bias, rotation)


def _draw_rotation(size: int, generator: torch.Generator) -> Tensor:
    """A random rotation that leaves the all-ones direction fixed, since LayerNorm subtracts that component."""

    def draw_basis() -> Tensor:
        vectors = torch.randn(size, size, generator=generator, dtype=torch.float64)
        vectors[:, 0] = 1
        basis: Tensor
        basis, triangle = torch.linalg.qr(vectors)
        return basis * triangle.diagonal().sign()

    return (draw_basis() @ draw_basis().T).float()


def _rescale(model: Model, generator: torch.Generator) -> None:
    """Each factor lies between 1/4 and 4."""
    _multiply(model, lambda size: 2 ** (4 * torch.rand(size, generator=generator) - 2))


def _flip(model: Model, generator: torch.Generator) -> None:
    """Each factor is 1 or −1."""
    _multiply(model, lambda size: 2.0 * torch.randint(2, (size,), generator=generator) - 1)


_STEPS = {"permute": _permute, "rotate": _rotate, "rescale": _rescale, "flip": _flip}


def _multiply(model: Model, draw_factors: Callable[[int], Tensor]) -> None:
    """Multiplies norm outputs and gated neurons by random factors, and divides the weights that read them to match."""
    anatomy = Anatomy(model.hf)
    offset = anatomy.spec.norm_offset
    for layer in range(anatomy.n_layers):
        for norm, readers in _block_inputs(anatomy, layer):
            factors = draw_factors(anatomy.d_model).to(norm.weight)
            norm.weight.add_(offset).mul_(factors).sub_(offset)
            if getattr(norm, "bias", None) is not None:
                norm.bias.mul_(factors)
            for reader in readers:
                matrix(reader).div_(factors)
        if anatomy.spec.gated:  # a neuron is linear in its up branch, which comes last
            _, _, ups, (down,) = anatomy.linears(layer)
            up = ups[-1]
            factors = draw_factors(anatomy.d_mlp).to(up.weight)
            matrix(up)[-anatomy.d_mlp :].mul_(factors[:, None])
            if up.bias is not None:
                up.bias[-anatomy.d_mlp :].mul_(factors)
            matrix(down).div_(factors)


class _NormedInput(NamedTuple):
    """A norm, with the linear maps that read its output."""

    norm: Any
    readers: list[Any]


def _block_inputs(anatomy: Anatomy, layer: int) -> list[_NormedInput]:
    """That of a block's attention, and that of its MLP."""
    qkv, _, ups, _ = anatomy.linears(layer)
    norms = anatomy.norms(layer)
    mlp_norm = norms[1] if len(norms) == 2 else norms[2]  # with four, each branch also has one after it
    return [_NormedInput(norms[0], qkv), _NormedInput(mlp_norm, ups)]


def _unembedding(anatomy: Anatomy) -> Any:
    """The map that reads the end of the residual stream."""
    return anatomy.projections[1] if anatomy.projections else anatomy.head


def _transform_stream(model: Model, anatomy: Anatomy, transform: Tensor) -> None:
    """Transforms every map that reads or writes the residual stream. The caller must deal with the norms."""
    embeddings = [part for part in anatomy.base.children() if isinstance(part, nn.Embedding)]
    if anatomy.projections:  # the tokens' embeddings have a width of their own, and reach the stream through one
        embeddings.remove(model.hf.get_input_embeddings())
        _transform_outputs(anatomy.projections[0], transform)
    for embedding in embeddings:
        _transform_last_axis(embedding.weight, transform)
    if anatomy.projections or not is_tied(model):
        _transform_last_axis(matrix(_unembedding(anatomy)), transform)
    for layer in range(anatomy.n_layers):
        qkv, (attn_proj,), ups, (down,) = anatomy.linears(layer)
        for reader in (*qkv, *ups):
            _transform_last_axis(matrix(reader), transform)
        _transform_outputs(attn_proj, transform)
        _transform_outputs(down, transform)


def _transform_outputs(linear: Any, transform: Tensor) -> None:
    _transform_last_axis(matrix(linear).T, transform)
    if linear.bias is not None:
        _transform_last_axis(linear.bias, transform)


def _transform_last_axis(weight: Tensor, transform: Tensor) -> None:
    """In place. The transform is a matrix, or a permutation that is given as an order."""
    transform = transform.to(weight.device)
    if transform.ndim == 2:
        weight.copy_(weight @ transform)
    else:
        weight.copy_(weight[..., transform])
