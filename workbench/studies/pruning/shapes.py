"""The sizes that a pruned model may have: those that its family's stock config can express."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench import WorkbenchError
from workbench.toolkit import Anatomy, check_number

AXES = ("mlp", "heads", "channels", "layers")
MULTIPLE = 32  # GGUF quantises a row in blocks of this many
ALIGNED_FROM = 128  # widths up to this one need not be multiples


class Shape(NamedTuple):
    """A model's sizes. Neurons (`mlp`) and heads are counted in one layer."""

    mlp: int
    heads: int
    channels: int
    layers: int
    kv_heads: int

    def __str__(self) -> str:
        heads = f"{self.heads} heads"
        if self.kv_heads != self.heads:
            heads += f" ({self.kv_heads} key-value)"
        return f"{self.layers} layers, {self.mlp} neurons, {heads}, {self.channels} channels"


def current_shape(anatomy: Anatomy) -> Shape:
    return Shape(
        mlp=anatomy.d_mlp,
        heads=anatomy.n_heads,
        channels=anatomy.d_model,
        layers=anatomy.n_layers,
        kv_heads=anatomy.n_kv_heads,
    )


def aligned(width: int) -> int:
    """Rounded down to a multiple that fast kernels, 2:4 sparsity and GGUF take. A tiny width stays as it is."""
    return width - width % MULTIPLE if width > ALIGNED_FROM else width


def check_shares(shares: dict[str, float]) -> None:
    for axis, share in shares.items():
        if not 0 <= check_number(axis, share) < 1:
            raise WorkbenchError(
                f"{axis} is the share to remove: at least 0 and below 1, not {share}. For a quarter, give 0.25."
            )


def wanted_shape(anatomy: Anatomy, shares: dict[str, float]) -> Shape:
    """The shape with these fractions removed. If it could not be reloaded, the error names the nearest that can."""
    full = current_shape(anatomy)
    sizes = {axis: _size_after(axis, getattr(full, axis), shares[axis]) for axis in AXES}
    if shares["mlp"]:
        rounded = aligned(sizes["mlp"] + MULTIPLE // 2) if sizes["mlp"] > ALIGNED_FROM else sizes["mlp"]
        sizes["mlp"] = min(rounded, aligned(full.mlp - 1))  # the nearest multiple, but some must go

    heads, channels = sizes["heads"], sizes["channels"]
    nearest = nearest_shape(anatomy, sizes)
    if nearest is None:
        fix = "Prune its neurons or layers instead."
    elif (nearest.heads, nearest.channels) == (heads, channels):
        return nearest
    else:
        fix = (
            f"The nearest shape is {nearest.heads} heads and {nearest.channels} channels: "
            f"heads={_share_text(nearest.heads, full.heads)}, channels={_share_text(nearest.channels, full.channels)}."
        )
    raise WorkbenchError(
        f"A stock {anatomy.family} model cannot have {heads} heads and {channels} channels: "
        f"{_broken_rule(anatomy, heads, channels)}. {fix}"
    )


def _size_after(axis: str, size: int, share: float) -> int:
    """How many units stay. It is an error if a share removes none of them, or all."""
    removed = round(share * size)
    if share and not 0 < removed < size:
        fix = "Leave it out."
        if size > 1:
            fix = f"Give a share from {_share_text(size - 1, size)} to {_share_text(1, size)}."
        raise WorkbenchError(f"{axis}={share} would remove {removed} of {size}. {fix}")
    return size - removed


def nearest_shape(anatomy: Anatomy, sizes: dict[str, int]) -> Shape | None:
    """The valid shape nearest to `sizes`. If `sizes` prunes heads or channels, the result does too."""
    full = (anatomy.n_heads, anatomy.d_model)
    wanted = (sizes["heads"], sizes["channels"])

    def distance(option: tuple[int, int]) -> float:
        total = 0.0
        for size, wanted_size, full_size in zip(option, wanted, full, strict=True):
            weight = 1 if wanted_size == full_size else 1.5  # a miss on an axis that is being pruned weighs more
            total += abs(size - wanted_size) / full_size * weight
        return total

    options = list(_valid_options(anatomy, sizes["channels"]))
    if wanted != full:
        options = [option for option in options if option != full]
    if not options:
        return None
    heads, channels = min(options, key=distance)
    return Shape(
        mlp=sizes["mlp"], heads=heads, channels=channels, layers=sizes["layers"], kv_heads=_kv_heads(anatomy, heads)
    )


def _valid_options(anatomy: Anatomy, near: int) -> Iterator[tuple[int, int]]:
    """(heads, channels): for every number of heads, the widths around `near` that some family's rule would allow."""
    for heads in range(anatomy.n_heads, 0, -1):
        multiple = near // heads * heads
        for channels in (near, near + 1, near - 1, multiple + heads, multiple, heads * anatomy.d_head, anatomy.d_model):
            if 0 < channels <= anatomy.d_model and _broken_rule(anatomy, heads, channels) is None:
                yield heads, channels


def _kv_heads(anatomy: Anatomy, heads: int) -> int:
    """The most key-value heads that can split `heads` query heads evenly without any group growing; 0 if none can."""
    group_size = anatomy.n_heads // anatomy.n_kv_heads
    for kv_heads in range(anatomy.n_kv_heads, 0, -1):
        if heads % kv_heads == 0 and heads // kv_heads <= group_size:
            return kv_heads
    return 0


def _broken_rule(anatomy: Anatomy, heads: int, channels: int) -> str | None:
    if not _kv_heads(anatomy, heads):
        return f"each of up to {anatomy.n_kv_heads} key-value heads must keep as many of its queries as the others"
    if anatomy.spec.width_rule == "product" and channels != heads * anatomy.d_head:
        return f"its channels must equal heads × {anatomy.d_head}"
    if anatomy.spec.width_rule == "multiple" and channels % heads:
        return "its channels must be a multiple of its heads"
    if anatomy.projections and channels == anatomy.projections[0].in_features:
        return "its channels must differ from the width of its embeddings"
    return None


def _share_text(kept: int, size: int) -> str:
    """The fraction to remove so that exactly `kept` of `size` remain, as a short decimal of two places or more."""
    for digits in range(2, 12):
        share = round(1 - kept / size, digits)
        if round(share * size) == size - kept:
            break
    return f"{share:g}"
