"""Running statistics of neurons, in tensors whose size does not depend on how much text has gone through."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.core.precision import in_float64

BEFORE, AFTER = 12, 3  # an exemplar's tokens on each side of its peak
CONTEXT = BEFORE + 1 + AFTER
QUANTILES = (0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999)
FIRING = 0.25  # a neuron counts as firing where it reaches this fraction of its peak

# A histogram for each sign, with four bins to an octave from 2⁻¹⁶ to 2¹⁶. A bin's number is the float's leading bits.
_BINS, _LOWEST, _SHIFT = 128, (127 - 16) * 4, 21
_EDGES = ((torch.arange(_BINS + 1, dtype=torch.int32) + _LOWEST) << _SHIFT).view(torch.float32).clone()
_EDGES[0] = 0

RunningStats = dict[str, Tensor]  # every tensor has a row for each neuron; an axis of 2 is the sign, positive first


def new_statistics(neurons: int, exemplars: int, device: torch.device) -> RunningStats:
    shape = (neurons, 2, exemplars)
    with device, torch.inference_mode(False):
        return {
            "sums": in_float64(torch.zeros(neurons, 2)),  # of activations, and of their squares
            "counts": torch.zeros(neurons, 2, _BINS, dtype=torch.int32),
            "peaks": torch.zeros(shape),  # absolute values; 0 marks an unused slot
            "ids": torch.full((*shape, CONTEXT), -1, dtype=torch.int32),
            "activations": torch.zeros(*shape, CONTEXT, dtype=torch.bfloat16),
        }


def add(running: RunningStats, values: Tensor, ids: Tensor, paths: Sequence[Tensor]) -> None:
    """Add [node, neuron] values to the statistics. `paths` lists each window's nodes; its first token is skipped."""
    nodes = torch.nn.utils.rnn.pad_sequence(list(paths), batch_first=True, padding_value=-1).to(values.device)
    body = values[torch.cat([path[1:] for path in paths])]
    running["sums"] += in_float64(torch.stack([body.sum(0), body.square().sum(0)], dim=1))
    _count(running["counts"], body)
    parts = body.split([len(path) - 1 for path in paths])
    sizes = torch.stack([torch.stack([part.amax(0), -part.amin(0)], dim=1) for part in parts], dim=2)
    _keep_best(running, sizes, values, ids.to(values.device), nodes)


def _count(counts: Tensor, body: Tensor) -> None:
    bits = body.view(torch.int32) >> _SHIFT
    bins = (bits & 0x3FF).sub_(_LOWEST).clamp_(0, _BINS - 1)
    bins += (bits >> 31) & _BINS  # all ones for a negative number
    bins += torch.arange(0, counts.numel(), 2 * _BINS, dtype=torch.int32, device=body.device)
    counts += torch.bincount(bins.flatten(), minlength=counts.numel()).view_as(counts)


def _keep_best(running: RunningStats, sizes: Tensor, values: Tensor, ids: Tensor, nodes: Tensor) -> None:
    """Keep the largest exemplars for each neuron and sign. `sizes` is each window's peak, [neuron, sign, window]."""
    peaks = running["peaks"].flatten(0, 1)
    kept, sizes = peaks.shape[1], sizes.flatten(0, 1)
    (rows,) = (sizes.amax(1) > peaks.amin(1)).nonzero(as_tuple=True)
    offered = torch.cat([peaks[rows], sizes[rows]], dim=1)
    best = offered.argsort(dim=1, descending=True, stable=True)[:, :kept]  # on a tie, the earlier one stays
    stays = torch.zeros_like(offered, dtype=torch.bool).scatter_(1, best, True)
    # Each row drops as many old exemplars as it gains new ones, so the two lists of indexes line up.
    changed, places = (~stays[:, :kept]).nonzero(as_tuple=True)
    rows, windows = rows[changed], stays[:, kept:].nonzero()[:, 1]
    neurons, signs = (rows // 2)[:, None], (1 - 2 * (rows % 2))[:, None]
    body = nodes[windows, 1:]
    at = (values[body, neurons] * signs).masked_fill_(body < 0, -torch.inf).argmax(1, keepdim=True) + 1
    around = at + torch.arange(CONTEXT, device=at.device)
    context = F.pad(nodes, (BEFORE, AFTER), value=-1)[windows[:, None], around]
    measured = (context >= 0) & (around > BEFORE)
    peaks[rows, places] = sizes[rows, windows]
    running["ids"].flatten(0, 1)[rows, places] = ids[context].where(context >= 0, -1).int()
    running["activations"].flatten(0, 1)[rows, places] = values[context, neurons].where(measured, torch.nan).bfloat16()


def merge_best(running: RunningStats, other: RunningStats) -> None:
    """Merge the exemplars of `other` into `running`, keeping the largest."""
    offered = torch.cat([running["peaks"], other["peaks"]], dim=2)
    best = offered.argsort(dim=2, descending=True, stable=True)[:, :, : running["peaks"].shape[2]]
    running["peaks"] = offered.gather(2, best)
    for name in ("ids", "activations"):
        running[name] = torch.cat([running[name], other[name]], dim=2).gather(
            2, best[..., None].expand_as(running[name])
        )


def summary(running: RunningStats, tokens: int) -> dict[str, Tensor]:
    """What an atlas keeps, on the CPU, with each neuron's exemplars from the largest down."""
    running = {name: value.cpu() for name, value in running.items()}
    mean, square = (running["sums"] / tokens).unbind(1)
    peaks, order = running["peaks"].sort(dim=2, descending=True, stable=True)
    order = order[..., None].expand_as(running["ids"])
    parts = list(zip(running["counts"].split(8192), peaks[:, :, 0].split(8192), strict=True))
    return {
        "mean": mean.float(),
        "std": (square - mean**2).clamp(min=0).sqrt().float(),
        "quantiles": torch.cat([_quantiles(counts.double() / tokens, top) for counts, top in parts]),
        "rates": torch.cat([_rates(counts.double() / tokens, top) for counts, top in parts]),
        "peaks": peaks,
        "ids": running["ids"].gather(2, order),
        "activations": running["activations"].gather(2, order),
    }


def _quantiles(shares: Tensor, peaks: Tensor) -> Tensor:
    ordered = torch.cat([shares[:, 1].flip(1), shares[:, 0]], dim=1)
    edges = torch.cat([-_EDGES[1:].flip(0), _EDGES])
    below, levels = ordered.cumsum(1), torch.tensor(QUANTILES, dtype=torch.float64).repeat(len(shares), 1)
    bins = torch.searchsorted(below, levels)
    low, high = edges[bins].maximum(-peaks[:, 1:]), edges[bins + 1].minimum(peaks[:, :1])
    found = high - (high - low) * ((below.gather(1, bins) - levels) / ordered.gather(1, bins)).float()
    return found.where(found.abs() > _EDGES[1], 0)


def _rates(shares: Tensor, peaks: Tensor) -> Tensor:
    threshold = (peaks[..., None] * FIRING).clamp(min=float(_EDGES[1]))
    above = ((_EDGES[1:] - threshold) / _EDGES.diff()).clamp(0, 1)
    above[..., -1] = 1  # the last bin has no upper end
    return (shares * above).sum(2).float()
