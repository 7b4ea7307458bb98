"""Calibration one layer at a time. Activations wait on disk, so memory does not grow with the text."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from workbench.core import runner
from workbench.core.fastpath import cross_products
from workbench.core.metrics import check_finite
from workbench.core.model import Model
from workbench.core.packing import Batch
from workbench.core.storage import is_disk_error
from workbench.core.tokens import Tokens
from workbench.core.workers import Share
from workbench.errors import WorkbenchError

Point = tuple[nn.Module, Literal["input", "output"]]


class _Done(Exception):
    pass


def capture(
    model: Model, batch: Batch, points: Iterable[Point], resume: runner.Resume | None = None
) -> dict[Point, Tensor]:
    """[batch, token, width] at each point, in the order in which they run. The pass stops once it has them all."""
    wanted, found = set(points), {}

    def keep(point: Point, value: Any) -> None:
        found[point] = (value[0] if isinstance(value, tuple) else value).reshape(*batch.frame.ids.shape, -1)
        if len(found) == len(wanted):
            raise _Done

    with ExitStack() as stack, suppress(_Done):
        for module, side in wanted:
            if side == "input":
                stack.enter_context(module.register_forward_pre_hook(lambda m, args: keep((m, "input"), args)))
            else:
                stack.enter_context(module.register_forward_hook(lambda m, args, out: keep((m, "output"), out)))
        runner.forward(model, batch, resume=resume)
    return found


def real(batch: Batch, value: Tensor) -> Tensor:
    """[token, width] in float32, without the padding."""
    return value[(batch.frame.positions >= 0).to(value.device)].float()


class Shelf:
    """Tensors kept in temporary files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, key: str, value: Tensor) -> None:
        save_file({"value": value.cpu().contiguous()}, self.folder / key)

    def get(self, key: str, device: torch.device) -> Tensor:
        return load_file(self.folder / key)["value"].to(device, copy=True)  # a copy, as the file will be replaced


@contextmanager
def shelved() -> Iterator[Shelf]:
    try:
        with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
            yield Shelf(Path(folder))
    except Exception as error:
        if not is_disk_error(error):
            raise
        raise WorkbenchError(
            f"Cannot keep the calibration's activations in {tempfile.gettempdir()}: {error}. "
            "Free some space, or set TMPDIR to another disk."
        ) from error


class Streams:
    """The residual stream of every batch of this worker's share of the text, as it enters one layer of a model."""

    def __init__(self, model: Model, windows: Sequence[Tokens], shelf: Shelf, name: str) -> None:
        self.model, self.shelf, self.name, self.layer = model, shelf, name, 0
        self.windows = sorted(windows, key=lambda window: len(window.ids))  # less padding
        self.share = Share(self.windows)

    def read(
        self, points: Iterable[Point], *, advance: int | None = None
    ) -> Iterator[tuple[Batch, dict[Point, Tensor]]]:
        """Each batch with its values at the points, which lie in this layer or later.

        With `advance`, the streams then stand before that layer.
        """
        points = list(points)
        end: list[Point] = [] if advance is None else [(self.model.anatomy.blocks[advance - 1], "output")]
        for number, batch in enumerate(runner.batches(self.model, self.share.sequences, share="none")):
            key = f"{self.name}-{number}"
            resume = runner.Resume(self.layer, self.shelf.get(key, self.model.device)) if self.layer else None
            found = capture(self.model, batch, points + end, resume)
            for point in end:
                self.shelf.put(key, found[point])
            yield batch, found
        self.layer = self.layer if advance is None else advance

    def peek(self, points: Iterable[Point]) -> dict[Point, Tensor]:
        """The first batch alone."""
        return next(self.read(points))[1]

    def step(self) -> None:
        """On to the next layer, if there is one."""
        if self.layer + 1 < self.model.n_layers:
            for _ in self.read([], advance=self.layer + 1):
                pass

    def grams(self, linears: Sequence[nn.Module], *, advance: bool = False) -> list[Tensor]:
        """For each linear map, XᵀX over its inputs X, [token, input]."""
        points: list[Point] = [(linear, "input") for linear in linears]
        sums: list[Any] = [0] * len(points)
        for batch, found in self.read(points, advance=self.layer + 1 if advance else None):
            for index, point in enumerate(points):
                inputs = real(batch, found[point])
                sums[index] += cross_products(inputs, inputs)
        return [check_finite(self.share.summed(gram)) for gram in sums]
