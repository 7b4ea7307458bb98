"""Calibration one layer at a time. Activations wait on disk, so memory does not grow with the text."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from workbench.core import runner
from workbench.core.onednn import cross_products
from workbench.core.packing import Batch
from workbench.core.sites import site_name
from workbench.core.structure import RESID_POST
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.core.workers import Partition
from workbench.loading.model import Model
from workbench.support.errors import WorkbenchError
from workbench.support.storage import is_disk_error


def unpadded(batch: Batch, value: Tensor) -> Tensor:
    """[token, width] in float32, without the padding."""
    return value[(batch.layout.positions >= 0).to(value.device)].flatten(1).float()


def relative(batch: Batch, values: Tensor, stream: Tensor) -> Tensor:
    """[token, width] values, each divided by the length of the residual stream at its token.

    Later layers read the stream through a norm, so that is the size at which they meet an error. Otherwise the few
    tokens with a huge stream, such as a window's first, would decide a fit.
    """
    return values / unpadded(batch, stream).norm(dim=1, keepdim=True).clamp(min=1e-12).to(values)


class DiskStore:
    """Tensors kept in temporary files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, key: str, value: Tensor) -> None:
        save_file({"value": value.cpu().contiguous()}, self.folder / key)

    def get(self, key: str, device: torch.device) -> Tensor:
        return load_file(self.folder / key)["value"].to(device, copy=True)  # a copy, as the file will be replaced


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
    """The residual stream at the input of one layer, kept on disk for each batch of this worker's part of the text."""

    def __init__(self, model: Model, windows: Sequence[Tokens], store: DiskStore, name: str) -> None:
        self.model, self.store, self.name, self.layer = model, store, name, 0
        self.windows = sorted(windows, key=lambda window: len(window.ids))  # less padding
        self.partition = Partition(len(self.windows))

    def read(self, names: Iterable[str], *, advance: int | None = None) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
        """Each batch with its activations at some sites, which lie in this layer or later.

        With `advance`, the stored streams then move on to the input of that layer.
        """
        end = [] if advance is None else [site_name(advance - 1, RESID_POST)]
        wanted = [*names, *end]
        for number, batch in enumerate(runner.batches(self.model, self.partition.of(self.windows), share="none")):
            key = f"{self.name}-{number}"
            resume = runner.Resume(self.layer, self.store.get(key, self.model.device)) if self.layer else None
            found = runner.read_sites(self.model, batch, wanted, resume)
            for name in end:
                self.store.put(key, found[name])
            yield batch, found
        self.layer = self.layer if advance is None else advance

    def site(self, kind: str) -> str:
        """The name of the site of this kind in the current layer."""
        return site_name(self.layer, kind)

    def set_aside(self, batch: Batch) -> Tensor:
        """[token]: whether its window is one of the quarter that a fit is checked on."""
        rows = [self.partition.rows[row] for row in batch.rows]
        return torch.cat([torch.full((len(self.windows[row].ids),), row % 4 == 1) for row in rows])

    def step(self) -> None:
        """Move on to the next layer, if there is one."""
        if self.layer + 1 < self.model.n_layers:
            for _ in self.read([], advance=self.layer + 1):
                pass

    def grams(self, kinds: Sequence[str], *, advance: bool = False, scaled: bool = False) -> list[Tensor]:
        """For each of this layer's sites, XᵀX over its [token, width] activations X, made `relative` if `scaled`."""
        sums: dict[str, Any] = dict.fromkeys(kinds, 0)
        sites = map(self.site, [*kinds, *[RESID_POST] * scaled])
        for batch, found in self.read(sites, advance=self.layer + 1 if advance else None):
            for kind in sums:
                inputs = unpadded(batch, found[self.site(kind)])
                if scaled:
                    inputs = relative(batch, inputs, found[self.site(RESID_POST)])
                sums[kind] += cross_products(inputs, inputs)
        return [check_finite(self.partition.all_reduce(gram)) for gram in sums.values()]
