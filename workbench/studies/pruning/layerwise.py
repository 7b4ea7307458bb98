"""Calibration one layer at a time. Activations wait on disk, so memory does not grow with the text."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from workbench import Model, WorkbenchError
from workbench.toolkit import (
    Batch,
    Kind,
    Tokens,
    check_finite,
    cross_products,
    is_disk_error,
    read_sites,
    runner,
    site_name,
)

T = TypeVar("T")
Activations = dict[str, Tensor]  # by site, [batch, token, ...]


def unpadded(batch: Batch, activation: Tensor) -> Tensor:
    """[token, width] in float32, without the padding."""
    is_token = (batch.layout.positions >= 0).to(activation.device)
    return activation[is_token].flatten(1).float()


def relative_to_stream(batch: Batch, values: Tensor, stream: Tensor) -> Tensor:
    """[token, width] values, each divided by the length of the residual stream at its token.

    Later layers read the stream through a norm, so that is the size at which they meet an error. Otherwise the few
    tokens with a huge stream, such as a window's first, would decide a fit.
    """
    lengths = unpadded(batch, stream).norm(dim=1, keepdim=True)
    return values / lengths.clamp(min=1e-12).to(values)


class DiskStore:
    """Tensors kept in temporary files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths: dict[tuple[object, ...], Path] = {}

    def put(self, key: tuple[object, ...], value: Tensor) -> None:
        path = self._paths.setdefault(key, self.folder / str(len(self._paths)))
        save_file({"value": value.cpu().contiguous()}, path)

    def get(self, key: tuple[object, ...], device: torch.device) -> Tensor:
        return load_file(self._paths[key])["value"].to(device, copy=True)  # a copy, as the file will be replaced


@contextmanager
def disk_store() -> Iterator[DiskStore]:
    try:
        with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
            yield DiskStore(Path(folder))
    except Exception as error:
        if not is_disk_error(error):
            raise
        raise WorkbenchError(
            f"Cannot keep the calibration's activations in {tempfile.gettempdir()}: {error}. "
            "Free some space, or set TMPDIR to another disk."
        ) from error


class ResidualStreams:
    """The text, as the residual stream that enters one `layer` of a model. It starts at the first.

    Each batch's stream is stored under its rows. A batch that has none, as after memory ran out and the batches
    changed, runs from the first layer. So the layers before the current one must not change any more.
    """

    def __init__(self, model: Model, windows: Sequence[Tokens], store: DiskStore) -> None:
        self.model = model
        self.windows = sorted(windows, key=lambda window: len(window.ids))  # less padding
        self.store = store
        self.layer = 0
        self._stored_layers: dict[tuple[int, ...], int] = {}  # by a batch's rows, the layer that its stream enters

    def site(self, kind: str) -> str:
        """The name of the site of this kind in the current layer."""
        return site_name(self.layer, kind)

    def total(
        self, sites: Iterable[str], work: Callable[[Batch, Activations], T], *, advance_to: int | None = None
    ) -> T:
        """The sum over batches of what `work` makes of the activations at some sites, in this layer or later ones.

        With `advance_to`, the same pass moves the streams on to the input of that layer.
        """
        sites = list(sites)
        if advance_to is not None:
            sites.append(site_name(advance_to - 1, Kind.RESID_POST))

        def run_batch(batch: Batch) -> T:
            activations = read_sites(self.model, batch, sites, self._resume(batch))
            sums = work(batch, activations)
            if advance_to is not None:
                self._keep(batch, runner.Resume(advance_to, activations[sites[-1]]))
            return sums

        sums = runner.total(self.model, self.windows, run_batch, share="none")
        if advance_to is not None:
            self.layer = advance_to
        return sums

    def advance(self) -> None:
        """Move on to the next layer, if there is one."""
        if self.layer + 1 < self.model.n_layers:
            self.total([], lambda batch, activations: 0, advance_to=self.layer + 1)

    def grams(self, kinds: Sequence[str], *, relative: bool = False, advance_to: int | None = None) -> list[Tensor]:
        """For each kind of site in this layer, XᵀX over its [token, width] activations X.

        If `relative`, X is relative to the stream that leaves the layer.
        """
        sites = [self.site(kind) for kind in kinds]
        stream_site = self.site(Kind.RESID_POST)

        def batch_grams(batch: Batch, activations: Activations) -> list[Tensor]:
            grams = []
            for site in sites:
                inputs = unpadded(batch, activations[site])
                if relative:
                    inputs = relative_to_stream(batch, inputs, activations[stream_site])
                grams.append(cross_products(inputs, inputs))
            return grams

        sites_to_read = [*sites, stream_site] if relative else sites
        return [check_finite(gram) for gram in self.total(sites_to_read, batch_grams, advance_to=advance_to)]

    def _keep(self, batch: Batch, resume: runner.Resume) -> None:
        rows = tuple(batch.rows)
        self.store.put((id(self), rows), resume.stream)  # a store may serve two models
        self._stored_layers[rows] = resume.layer

    def _resume(self, batch: Batch) -> runner.Resume | None:
        rows = tuple(batch.rows)
        if self._stored_layers.get(rows) != self.layer:
            return None
        return runner.Resume(self.layer, self.store.get((id(self), rows), self.model.device))
