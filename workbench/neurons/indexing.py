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

from workbench.causal.activations import sweep
from workbench.causal.units import Neuron, by_site, check_neurons
from workbench.core import launch, runner, workers
from workbench.core.bulk import cut
from workbench.core.hooks import hooks_in
from workbench.core.interrupts import held_interrupts, stopping_together
from workbench.core.metrics import check_finite, check_model
from workbench.core.model import Model
from workbench.core.progress import progress, say
from workbench.core.storage import cache_folder, writing
from workbench.core.tokens import Tokens
from workbench.core.weights import config_text
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.text import Text, read_text, topic_text
from workbench.neurons import tally as tallies
from workbench.neurons.atlas import VERSION, Atlas, Source, token_ids, weights_key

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
    every = (Neuron(layer, index) for layer in range(model.n_layers) for index in range(model.d_mlp))
    chosen = list(every) if neurons is None else sorted(set(check_neurons(model, neurons)))
    weights, corpus = weights_key(model), hash_of(passages)
    vocabulary = sorted(model.tokenizer.get_vocab().items()), model.encoder.lead
    settings = VERSION, weights, config_text(model), str(model.hf.dtype), model.device.type, vocabulary, corpus
    folder = cache_folder() / "atlases" / hash_of([*settings, by_site(chosen), exemplars, window])[:32]
    workers.agree(model, folder.name, cache)
    cached = None
    with suppress(WorkbenchError):  # one that is missing or damaged is made again
        cached = Atlas.load(folder) if cache else None
    if not workers.votes(cached is None) and cached is not None:
        return cached
    run = _Run(model, chosen, exemplars, folder.with_suffix(".partial") if cache and launch.leads() else None)
    run.over(passages, window)
    tensors = tallies.summary(run.tally, run.tokens)
    tensors["neurons"] = torch.tensor([(neuron.layer, neuron.index) for neuron in chosen])
    ids = token_ids(tensors)
    source = Source(model.name, model.revision, weights, corpus, run.tokens, int(window))
    made = Atlas(source, tensors, dict(zip(ids, model.encoder.pieces(ids), strict=True)))
    if run.checkpoint:
        shutil.rmtree(folder, ignore_errors=True)
        with _optional():
            made.save(folder)
            run.checkpoint.unlink(missing_ok=True)
    workers.votes(True)  # so that the next call finds it
    return made


def check_unedited(model: Model) -> None:
    if hooks_in(model.hf):
        raise WorkbenchError(
            f"{model.name} has hooks, and an atlas describes the model as its weights have it. Leave the `with` block."
        )


def atlas_of(model: Model, given: Atlas | None) -> Atlas:
    """The one given, if it is this model's, or else the default."""
    check_model(model)
    if given is None:
        return atlas(model)
    if not isinstance(given, Atlas):
        raise WorkbenchError(f"atlas must come from wb.atlas or wb.Atlas.load, not be {given!r:.80}.")
    given.check(model)
    return given


class _Run:
    """Workers take the groups of windows in turn. The first holds all that came before the last checkpoint."""

    def __init__(self, model: Model, neurons: list[Neuron], exemplars: int, checkpoint: Path | None) -> None:
        self.model, self.checkpoint, self.indexes = model, checkpoint, by_site(neurons)
        self._empty = partial(tallies.new_tally, len(neurons), exemplars, model.device)
        self.tally = self._empty()
        self.windows = self.tokens = 0
        if checkpoint is not None:
            with suppress(OSError, SafetensorError, KeyError):  # one that is missing or damaged is started again
                stored = load_file(checkpoint)
                parts = [(value, stored[name]) for name, value in self.tally.items()]
                self.windows, self.tokens = stored["done"].tolist()
                for value, part in parts:
                    value.copy_(part)
        self.windows, self.tokens = workers.told(torch.tensor([self.windows, self.tokens])).tolist()

    def over(self, passages: list[str], window: int) -> None:
        model, saved = self.model, time.monotonic()
        with progress("Indexing", sum(map(len, passages)), "character") as bar:

            def pieces() -> Iterator[str]:
                for piece in cut(passages, window):
                    yield piece
                    bar.update(len(piece))

            groups = _groups(islice(model.encoder.windows(pieces(), window), self.windows, None), model)
            try:
                with stopping_together() as check:
                    while turn := list(islice(groups, launch.count())):
                        self._add(turn)
                        check()
                        if workers.votes(time.monotonic() - saved > _SAVE_EVERY):
                            self._save()
                            saved = time.monotonic()
            except KeyboardInterrupt:
                self._save()
                raise
        self._merge()
        if not self.tokens:
            raise WorkbenchError("The text is too short: a passage needs at least two tokens.")

    def _add(self, turn: list[list[Tokens]]) -> None:
        own = turn[launch.rank() : launch.rank() + 1]
        passes = [each for group in own for each in sweep(self.model, group, list(self.indexes), label=None)]
        with held_interrupts():  # or some layers would count these windows, and others not
            for batch, seen in passes:
                start = 0
                for site, indexes in self.indexes.items():
                    values = seen[site] if len(indexes) == self.model.d_mlp else seen[site][:, indexes]
                    rows = {name: value[start : start + len(indexes)] for name, value in self.tally.items()}
                    tallies.add(rows, values.to(self.model.device).float(), batch.frame.ids.flatten(), batch.nodes)
                    start += len(indexes)
            self.windows += sum(map(len, turn))
            self.tokens += sum(len(window.ids) - 1 for group in turn for window in group)
        check_finite(self.tally["sums"])

    def _merge(self) -> None:
        """Every worker gets the tally of all."""
        if launch.count() == 1:
            return
        merged = self._empty() | {name: workers.summed(self.tally[name]) for name in ("sums", "counts")}
        for rank in range(launch.count()):
            best = {name: workers.told(self.tally[name], rank) for name in ("peaks", "ids", "activations")}
            tallies.merge_best(merged, best)
        self.tally = merged

    def _save(self) -> None:
        self._merge()
        if not launch.leads():
            self.tally = self._empty()
        elif self.checkpoint is not None and self.windows:
            with _optional(), writing(self.checkpoint, overwrite=True) as draft:
                save_file(self.tally | {"done": torch.tensor([self.windows, self.tokens])}, draft)


def _groups(windows: Iterator[Tokens], model: Model) -> Iterator[list[Tokens]]:
    """As many windows as one pass takes."""
    group: list[Tokens] = []
    for window in windows:
        if group and sum(len(each.ids) for each in (*group, window)) > runner.budget(model):
            yield group
            group = []
        group.append(window)
    if group:
        yield group


def hash_of(items: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item, default=int).encode())
    return digest.hexdigest()


@contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except WorkbenchError as error:
        say(f"The atlas is not cached. {error}")
