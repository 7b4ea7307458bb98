"""Making an atlas: one pass over a corpus, which is cached and can be resumed."""

import hashlib
import json
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from workbench.causal.activations import iter_activations
from workbench.causal.units import Neuron, UnitIndex, by_site, check_neurons
from workbench.core import runner, workers
from workbench.core.characters import PARTIAL
from workbench.core.hooks import hooks_in
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.core.workers import deferred_interrupts, synchronised_interrupts
from workbench.inputs.text import Text, read_text, topic_text
from workbench.loading.model import Model, check_model
from workbench.loading.saving import source_name
from workbench.loading.weights import config_text
from workbench.meanings import statistics
from workbench.meanings.atlas import FORMAT, Atlas, Source, signs_key, token_ids, weights_key
from workbench.measure.windows import in_pieces, text_windows
from workbench.support import launch
from workbench.support.errors import WorkbenchError, check_count
from workbench.support.progress import progress, say
from workbench.support.storage import atomic_write, cache_folder

WINDOW = 128
_SAVE_EVERY = 60  # seconds


def atlas(
    model: Model,
    text: Text | None = None,
    *,
    neurons: Iterable[Neuron] | None = None,
    exemplars: int = 10,
    window: int = WINDOW,
    cache: bool = True,
) -> Atlas:
    """Run the model over a corpus, and keep each neuron's top exemplars, quantiles, mean and firing rate.

        wb.atlas(model)[wb.Neuron(17, 566)]

    The default text is `wb.topics()`, and the default neurons are all. The result is cached by model and text, and
    after an interruption the same call carries on. With `cache=False` nothing is read or written.
    """
    check_model(model)
    check_count("exemplars", exemplars)
    check_count("window", window, 2)
    check_unedited(model)
    passages = topic_text() if text is None else read_text(text)
    chosen = list(UnitIndex(model, Neuron)) if neurons is None else sorted(set(check_neurons(model, neurons)))
    weights, corpus = weights_key(model), hash_items(passages)
    vocabulary = sorted(model.tokenizer.get_vocab().items()), model.encoder.bos_ids
    settings = FORMAT.version, weights, config_text(model), str(model.hf.dtype), model.device.type, vocabulary, corpus
    folder = cache_folder() / "atlases" / hash_items([*settings, by_site(chosen), exemplars, window])[:32]
    workers.check_same_inputs(model, folder.name, cache)
    cached = None
    with suppress(WorkbenchError):  # a missing or damaged cached atlas is rebuilt
        cached = Atlas.load(folder) if cache else None
    if not workers.count_true(cached is None) and cached is not None:
        return cached
    indexer = _Indexer(model, chosen, exemplars, folder.with_suffix(".partial") if cache and launch.is_main() else None)
    indexer.over(passages, window)
    tensors = statistics.summary(indexer.running, indexer.tokens)
    tensors["neurons"] = torch.tensor([(neuron.layer, neuron.index) for neuron in chosen])
    ids = token_ids(tensors)
    source = Source(source_name(model), model.revision, weights, corpus, indexer.tokens, int(window))
    pieces = dict(zip(ids, model.encoder.token_texts(ids), strict=True))
    split = {token: list(model.encoder.to_bytes([token])[0]) for token, text in pieces.items() if PARTIAL in text}
    made = Atlas(source, tensors, pieces, split, signs_key(model), model.hf.dtype == torch.float16)
    if indexer.checkpoint:
        shutil.rmtree(folder, ignore_errors=True)
        with _unless_unwritable():
            made.save(folder)
            indexer.checkpoint.unlink(missing_ok=True)
    workers.count_true(True)  # all workers wait here for the save, so that their next call finds the atlas
    return made


def check_unedited(model: Model) -> None:
    if hooks_in(model.hf):
        raise WorkbenchError(
            f"{model.name} has hooks, and an atlas describes the model as its weights have it. Leave the `with` block."
        )


def resolve_atlas(model: Model, given: Atlas | None) -> Atlas:
    """Return the given atlas after checking that it is this model's, or the default atlas if none is given."""
    check_model(model)
    if given is None:
        return atlas(model)
    if not isinstance(given, Atlas):
        raise WorkbenchError(f"atlas must come from wb.atlas or wb.Atlas.load, not be {given!r:.80}.")
    given.check(model)
    return given


class _Indexer:
    """Gathers the statistics. Workers take groups of windows in turn; rank 0 holds the totals of the last save."""

    def __init__(self, model: Model, neurons: list[Neuron], exemplars: int, checkpoint: Path | None) -> None:
        self.model, self.checkpoint, self.indexes = model, checkpoint, by_site(neurons)
        self._empty = partial(statistics.new_statistics, len(neurons), exemplars, model.device)
        self.running = self._empty()
        self.windows = self.tokens = 0
        if checkpoint is not None:
            with suppress(OSError, SafetensorError, KeyError):  # a missing or damaged checkpoint means a fresh start
                stored = load_file(checkpoint)
                parts = [(value, stored[name]) for name, value in self.running.items()]
                self.windows, self.tokens = stored["done"].tolist()
                for value, part in parts:
                    value.copy_(part)
        self.windows, self.tokens = workers.broadcast(torch.tensor([self.windows, self.tokens])).tolist()

    def over(self, passages: list[str], window: int) -> None:
        model, saved = self.model, time.monotonic()
        with progress("Indexing", sum(map(len, passages)), "character") as bar:

            def pieces() -> Iterator[str]:
                for piece in in_pieces(passages, window):
                    yield piece
                    bar.update(len(piece))

            groups = _groups(islice(text_windows(model, pieces(), window), self.windows, None), model)
            try:
                with synchronised_interrupts() as check:
                    while batch_of_each := list(islice(groups, launch.world_size())):
                        self._add(batch_of_each)
                        check()
                        if workers.count_true(time.monotonic() - saved > _SAVE_EVERY):
                            self._save()
                            saved = time.monotonic()
            except KeyboardInterrupt:
                self._save()
                raise
        self._merge()

    def _add(self, batch_of_each: list[list[Tokens]]) -> None:
        own = batch_of_each[launch.rank() : launch.rank() + 1]
        passes = [each for group in own for each in iter_activations(self.model, group, list(self.indexes), label=None)]
        with deferred_interrupts():  # Ctrl-C in here would leave these windows counted in only some layers
            for batch, seen in passes:
                start = 0
                for site, indexes in self.indexes.items():
                    values = seen[site] if len(indexes) == seen[site].shape[1] else seen[site][:, indexes]
                    rows = {name: value[start : start + len(indexes)] for name, value in self.running.items()}
                    statistics.add(rows, values.to(self.model.device).float(), batch.layout.ids.flatten(), batch.nodes)
                    start += len(indexes)
            self.windows += sum(map(len, batch_of_each))
            self.tokens += sum(len(window.ids) - 1 for group in batch_of_each for window in group)
        check_finite(self.running["sums"])

    def _merge(self) -> None:
        """Combine all workers' statistics, and give every worker the result."""
        if launch.world_size() == 1:
            return
        merged = self._empty() | {name: workers.all_reduce(self.running[name]) for name in ("sums", "counts")}
        for rank in range(launch.world_size()):
            best = {name: workers.broadcast(self.running[name], rank) for name in ("peaks", "ids", "activations")}
            statistics.merge_best(merged, best)
        self.running = merged

    def _save(self) -> None:
        self._merge()
        if not launch.is_main():
            self.running = self._empty()
        elif self.checkpoint is not None and self.windows:
            with _unless_unwritable(), atomic_write(self.checkpoint, overwrite=True) as draft:
                save_file(self.running | {"done": torch.tensor([self.windows, self.tokens])}, draft)


def _groups(windows: Iterator[Tokens], model: Model) -> Iterator[list[Tokens]]:
    """Split the windows into groups that each fit in one forward pass."""
    group: list[Tokens] = []
    for window in windows:
        if group and sum(len(each.ids) for each in (*group, window)) > runner.budget(model):
            yield group
            group = []
        group.append(window)
    if group:
        yield group


def hash_items(items: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item, default=int).encode())
    return digest.hexdigest()


@contextmanager
def _unless_unwritable() -> Iterator[None]:
    try:
        yield
    except WorkbenchError as error:
        say(f"The atlas is not cached. {error}")
