"""The sizes that a pruned model may have: those that its family's stock config can express."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.core.anatomy import Anatomy
from workbench.support.errors import WorkbenchError, check_number

AXES = ("mlp", "heads", "channels", "layers")
ALIGNED_FROM = 128
MULTIPLE = 32  # GGUF quantises a row in blocks of this many


class Shape(NamedTuple):
    mlp: int
    heads: int
    channels: int
    layers: int
    kv_heads: int

    def __str__(self) -> str:
        heads = f"{self.heads} heads" + (f" ({self.kv_heads} key-value)" if self.kv_heads != self.heads else "")
        return f"{self.layers} layers, {self.mlp} neurons, {heads}, {self.channels} channels"


def current_shape(anatomy: Anatomy) -> Shape:
    return Shape(anatomy.d_mlp, anatomy.n_heads, anatomy.d_model, anatomy.n_layers, anatomy.n_kv_heads)


def aligned(neurons: int) -> int:
    """Rounded down to a multiple that fast kernels, 2:4 sparsity and GGUF take. A tiny width stays as it is."""
    return neurons - neurons % MULTIPLE if neurons > ALIGNED_FROM else neurons


def check_shares(shares: dict[str, float]) -> None:
    for axis, share in shares.items():
        if not 0 <= check_number(axis, share) < 1:
            raise WorkbenchError(
                f"{axis} is the share to remove: at least 0 and below 1, not {share}. For a quarter, give 0.25."
            )


def wanted_shape(anatomy: Anatomy, shares: dict[str, float]) -> Shape:
    """The shape with these fractions removed. If it could not be reloaded, the error names the nearest that can."""
    full = current_shape(anatomy)
    sizes = {axis: size - round(shares[axis] * size) for axis, size in zip(AXES, full, strict=False)}
    for axis, size in zip(AXES, full, strict=False):
        if shares[axis] and not 0 < sizes[axis] < size:
            low, high = _share(size - 1, size), _share(1, size)
            fix = f"Give a share from {low} to {high}." if size > 1 else "Leave it out."
            raise WorkbenchError(f"{axis}={shares[axis]} would remove {size - sizes[axis]} of {size}. {fix}")
    if shares["mlp"]:
        half = MULTIPLE // 2 * (sizes["mlp"] > ALIGNED_FROM)  # so that it goes to the nearest multiple
        sizes["mlp"] = min(aligned(sizes["mlp"] + half), aligned(full.mlp - 1))
    nearest = nearest_shape(anatomy, sizes)
    if nearest is not None and (nearest.heads, nearest.channels) == (sizes["heads"], sizes["channels"]):
        return nearest
    fix = "Prune its neurons or layers instead."
    if nearest is not None:
        arguments = (f"{axis}={_share(getattr(nearest, axis), getattr(full, axis))}" for axis in ("heads", "channels"))
        fix = f"The nearest shape is {nearest.heads} heads and {nearest.channels} channels: {', '.join(arguments)}."
    raise WorkbenchError(
        f"A stock {anatomy.family} model cannot have {sizes['heads']} heads and {sizes['channels']} channels: "
        f"{_rule(anatomy, sizes['heads'], sizes['channels'])}. {fix}"
    )


def nearest_shape(anatomy: Anatomy, sizes: dict[str, int]) -> Shape | None:
    """The valid shape nearest to `sizes`. If `sizes` prunes heads or channels, the result does too."""
    full, wanted = (anatomy.n_heads, anatomy.d_model), (sizes["heads"], sizes["channels"])

    def distance(option: tuple[int, int]) -> float:  # a miss on an axis that is being pruned weighs more
        return sum(
            abs(size - goal) / whole * (1 if goal == whole else 1.5)
            for size, goal, whole in zip(option, wanted, full, strict=True)
        )

    options = [option for option in _options(anatomy, wanted[1]) if option != full or wanted == full]
    if not options:
        return None
    heads, channels = min(options, key=distance)
    return Shape(sizes["mlp"], heads, channels, sizes["layers"], _kv_heads(anatomy, heads))


def _options(anatomy: Anatomy, near: int) -> Iterator[tuple[int, int]]:
    for heads in range(anatomy.n_heads, 0, -1):
        below = near // heads * heads
        for channels in (near, near + 1, near - 1, below + heads, below, heads * anatomy.d_head, anatomy.d_model):
            if 0 < channels <= anatomy.d_model and not _rule(anatomy, heads, channels):
                yield heads, channels


def _kv_heads(anatomy: Anatomy, heads: int) -> int:
    """The most key-value heads that can split `heads` query heads evenly without any group growing; 0 if none can."""
    group = anatomy.n_heads // anatomy.n_kv_heads
    return max((kv for kv in range(1, anatomy.n_kv_heads + 1) if heads % kv == 0 and heads // kv <= group), default=0)


def _rule(anatomy: Anatomy, heads: int, channels: int) -> str | None:
    """The rule that a shape breaks, if any."""
    if not _kv_heads(anatomy, heads):
        return f"each of up to {anatomy.n_kv_heads} key-value heads must keep as many of its queries as the others"
    if anatomy.spec.width_rule == "product" and channels != heads * anatomy.d_head:
        return f"its channels must equal heads × {anatomy.d_head}"
    if anatomy.spec.width_rule == "multiple" and channels % heads:
        return "its channels must be a multiple of its heads"
    if anatomy.projections and channels == anatomy.projections[0].in_features:
        return "its channels must differ from the width of its embeddings"
    return None


def _share(kept: int, size: int) -> str:
    """The fraction to remove so that exactly `kept` of `size` remain, as a short decimal of two places or more."""
    shares = (round(1 - kept / size, digits) for digits in range(2, 12))
    return f"{next(share for share in shares if round(share * size) == size - kept):g}"
