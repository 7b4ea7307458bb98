"""Running statistics of neurons, in tensors whose size does not depend on how much text has gone through."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.toolkit import in_float64

SIGNS = (1, -1)  # their order on a tensor's sign axis
BEFORE, AFTER = 12, 3  # an exemplar's tokens on each side of its peak
CONTEXT = BEFORE + 1 + AFTER
QUANTILES = (0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999)
FIRING = 0.25  # a neuron counts as firing where it reaches this fraction of its peak

# Each sign has a histogram, with four bins to an octave from 2⁻¹⁶ to 2¹⁶. So a float32's bin can be read from its
# leading bits: after the sign come the 8 of its exponent, which is 127 for 1.0, and the first 2 of its fraction.
_BINS = 128
_SHIFT = 21  # the other bits of the fraction
_LOWEST = (127 - 16) * 4  # the leading bits of 2⁻¹⁶
_EDGES = ((torch.arange(_BINS + 1, dtype=torch.int32) + _LOWEST) << _SHIFT).view(torch.float32).clone()
_EDGES[0] = 0
_NEURONS_AT_ONCE = 8192  # whose histograms are held in float64


class Statistics(NamedTuple):
    """What some neurons have done so far. The exemplars are in no order."""

    sums: Tensor  # [neuron], of the activations
    squares: Tensor  # [neuron], the sum of their squares
    counts: Tensor  # [neuron, sign, bin]
    peaks: Tensor  # [neuron, sign, exemplar], absolute values; 0 marks an unused slot
    ids: Tensor  # [neuron, sign, exemplar, token]; -1 lies outside the window
    activations: Tensor  # [neuron, sign, exemplar, token]

    def rows(self, start: int, end: int) -> "Statistics":
        """A view of some of the neurons."""
        return Statistics(*(tensor[start:end] for tensor in self))


def new_statistics(neurons: int, exemplars: int, device: torch.device) -> Statistics:
    """The statistics of no text."""
    with device, torch.inference_mode(False):
        return Statistics(
            sums=in_float64(torch.zeros(neurons)),
            squares=in_float64(torch.zeros(neurons)),
            counts=torch.zeros(neurons, 2, _BINS, dtype=torch.int32),
            peaks=torch.zeros(neurons, 2, exemplars),
            ids=torch.full((neurons, 2, exemplars, CONTEXT), -1, dtype=torch.int32),
            activations=torch.zeros(neurons, 2, exemplars, CONTEXT, dtype=torch.bfloat16),
        )


def add(running: Statistics, values: Tensor, ids: Tensor, paths: Sequence[Tensor]) -> None:
    """Adds a pass's float32 [node, neuron] values. `paths` lists each window's nodes, of which the first is skipped."""
    counted = values[torch.cat([path[1:] for path in paths])]  # [token, neuron]
    running.sums.add_(in_float64(counted.sum(0)))
    running.squares.add_(in_float64(counted.square().sum(0)))
    _add_to_histograms(running.counts, counted)

    window_peaks = []
    for window in counted.split([len(path) - 1 for path in paths]):
        window_peaks.append(torch.stack([window.amax(0), -window.amin(0)], dim=1))
    nodes = pad_sequence(list(paths), batch_first=True, padding_value=-1).to(values.device)
    _add_exemplars(running, torch.stack(window_peaks, dim=2), values, ids.to(values.device), nodes)


def _add_to_histograms(counts: Tensor, values: Tensor) -> None:
    """Gives each of the [token, neuron] values its place in the flattened `counts`, and counts all at once."""
    leading_bits = values.view(torch.int32) >> _SHIFT
    bins = (leading_bits & 0x3FF).sub_(_LOWEST).clamp_(0, _BINS - 1)
    bins += (leading_bits >> 31) & _BINS  # a negative number shifts to all ones, and so goes to the second histogram
    bins += torch.arange(0, counts.numel(), 2 * _BINS, dtype=torch.int32, device=values.device)  # each neuron's start
    counts += torch.bincount(bins.flatten(), minlength=counts.numel()).view_as(counts)


def _add_exemplars(running: Statistics, window_peaks: Tensor, values: Tensor, ids: Tensor, nodes: Tensor) -> None:
    """Windows with higher peaks take the place of exemplars with lower ones.

    `window_peaks` is [neuron, sign, window], and `nodes` is [window, position], padded with -1.
    """
    # Here a row is one sign of one neuron.
    peaks = running.peaks.flatten(0, 1)
    window_peaks = window_peaks.flatten(0, 1)
    rows, slots, windows = _replacements(peaks, window_peaks)
    neurons = (rows // 2)[:, None]
    signs = (1 - 2 * (rows % 2))[:, None]

    counted_nodes = nodes[windows, 1:]  # [replacement, position]
    signed_values = (values[counted_nodes, neurons] * signs).masked_fill_(counted_nodes < 0, -torch.inf)
    peak_positions = signed_values.argmax(1, keepdim=True) + 1

    # With BEFORE more places in front of a window, a peak's old position is where its context starts.
    places = peak_positions + torch.arange(CONTEXT, device=peak_positions.device)
    context = F.pad(nodes, (BEFORE, AFTER), value=-1)[windows[:, None], places]  # [replacement, token]
    in_window = context >= 0
    is_counted = in_window & (places > BEFORE)

    peaks[rows, slots] = window_peaks[rows, windows]
    running.ids.flatten(0, 1)[rows, slots] = ids[context].where(in_window, -1).int()
    running.activations.flatten(0, 1)[rows, slots] = values[context, neurons].where(is_counted, torch.nan).bfloat16()


def _replacements(peaks: Tensor, window_peaks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each exemplar that must go: its row, its slot, and the window that takes its place."""
    n_slots = peaks.shape[1]
    (changed_rows,) = (window_peaks.amax(1) > peaks.amin(1)).nonzero(as_tuple=True)
    candidates = torch.cat([peaks[changed_rows], window_peaks[changed_rows]], dim=1)
    best = candidates.argsort(dim=1, descending=True, stable=True)[:, :n_slots]  # on a tie, the earlier one stays
    is_kept = torch.zeros_like(candidates, dtype=torch.bool).scatter_(1, best, True)
    # Each row drops as many old exemplars as it gains new ones, so the two lists of indexes line up.
    rows, slots = (~is_kept[:, :n_slots]).nonzero(as_tuple=True)
    _, windows = is_kept[:, n_slots:].nonzero(as_tuple=True)
    return changed_rows[rows], slots, windows


def merge(running: Statistics, other: Statistics) -> None:
    """Adds the same neurons' statistics on other text, which may lie on another device."""
    other = Statistics(*(theirs.to(ours.device) for ours, theirs in zip(running, other, strict=True)))
    running.sums.add_(other.sums)
    running.squares.add_(other.squares)
    running.counts.add_(other.counts)

    peaks, other_peaks = running.peaks.flatten(0, 1), other.peaks.flatten(0, 1)
    rows, slots, other_slots = _replacements(peaks, other_peaks)
    peaks[rows, slots] = other_peaks[rows, other_slots]
    running.ids.flatten(0, 1)[rows, slots] = other.ids.flatten(0, 1)[rows, other_slots]
    running.activations.flatten(0, 1)[rows, slots] = other.activations.flatten(0, 1)[rows, other_slots]


def summarise(running: Statistics, tokens: int) -> dict[str, Tensor]:
    """The tensors that an atlas keeps, on the CPU, with each neuron's exemplars from the largest down."""
    running = Statistics(*(tensor.cpu() for tensor in running))
    mean = running.sums / tokens
    variance = (running.squares / tokens - mean**2).clamp(min=0)
    peaks, order = running.peaks.sort(dim=2, descending=True, stable=True)
    order = order[..., None].expand_as(running.ids)

    quantiles, rates = [], []
    for start in range(0, len(peaks), _NEURONS_AT_ONCE):
        rows = slice(start, start + _NEURONS_AT_ONCE)
        shares = running.counts[rows].double() / tokens
        quantiles.append(_quantiles(shares, peaks[rows, :, 0]))
        rates.append(_firing_rates(shares, peaks[rows, :, 0]))
    return {
        "mean": mean.float(),
        "std": variance.sqrt().float(),
        "quantiles": torch.cat(quantiles),
        "rates": torch.cat(rates),
        "peaks": peaks,
        "ids": running.ids.gather(2, order),
        "activations": running.activations.gather(2, order),
    }


def _quantiles(shares: Tensor, highest: Tensor) -> Tensor:
    """[neuron, level], from the [neuron, sign, bin] shares of the tokens and the [neuron, sign] highest peaks."""
    histogram = torch.cat([shares[:, 1].flip(1), shares[:, 0]], dim=1)  # from the most negative bin up
    edges = torch.cat([-_EDGES[1:].flip(0), _EDGES])
    cumulative = histogram.cumsum(1)
    levels = torch.tensor(QUANTILES, dtype=torch.float64).repeat(len(shares), 1)
    bins = torch.searchsorted(cumulative, levels)

    # Values are taken to lie evenly in their bin, up to the most extreme one that was seen.
    low = edges[bins].maximum(-highest[:, 1:])
    high = edges[bins + 1].minimum(highest[:, :1])
    part_above = (cumulative.gather(1, bins) - levels) / histogram.gather(1, bins)
    quantiles = high - (high - low) * part_above.float()
    return quantiles.where(quantiles.abs() > _EDGES[1], 0)


def _firing_rates(shares: Tensor, highest: Tensor) -> Tensor:
    """[neuron, sign], from the same."""
    threshold = (highest[..., None] * FIRING).clamp(min=float(_EDGES[1]))
    part_above = ((_EDGES[1:] - threshold) / _EDGES.diff()).clamp(0, 1)  # of each bin
    part_above[..., -1] = 1  # the last bin has no upper end
    return (shares * part_above).sum(2).float()
