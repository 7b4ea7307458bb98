"""`wb.atlas`: one run over a corpus, which is cached and can be resumed."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import torch

from workbench import Model, Neuron, WorkbenchError, topics
from workbench.studies.meanings import statistics
from workbench.studies.meanings.atlas import FORMAT, Atlas, AtlasSource, assemble_atlas, hash_items, hash_weights
from workbench.studies.meanings.caching import AtlasCache, Tally
from workbench.studies.meanings.checks import check_neurons, check_unedited
from workbench.toolkit import (
    Text,
    Tokens,
    UnitIndex,
    by_site,
    check_count,
    check_finite,
    check_model,
    config_text,
    deferred_interrupts,
    divisible,
    in_parts,
    in_pieces,
    iter_activations,
    progress,
    read_text,
    runner,
    source_name,
    text_windows,
)

WINDOW = 128
_PASSES_PER_ROUND = 16
_SAVE_EVERY = 60  # seconds

T = TypeVar("T")


@divisible
def atlas(
    model: Model,
    text: Text | None = None,
    *,
    neurons: Iterable[Neuron] | None = None,
    exemplars: int = 10,
    window: int = WINDOW,
    cache: bool = True,
) -> Atlas:
    """Runs the model over a corpus, and returns an `Atlas` of each neuron's top exemplars, quantiles, mean and firing
    rate.

        wb.atlas(model)[wb.Neuron(17, 566)]

    The default text is `wb.topics()`, and the default neurons are all. The result is cached by model and text, and
    after an interruption the same call carries on. With `cache=False` nothing is read or written.

    Quantiles come from a histogram, and are within 25%.
    """
    check_model(model)
    check_count("exemplars", exemplars)
    check_count("window", window, 2)
    check_unedited(model)
    passages = read_text(topics() if text is None else text)
    chosen = list(UnitIndex(model, Neuron)) if neurons is None else sorted(set(check_neurons(model, neurons)))

    weights_hash = hash_weights(model)
    text_hash = hash_items(passages)
    key = _cache_key(model, weights_hash, text_hash, chosen, exemplars, window)
    store = AtlasCache(key) if cache else None
    if store is not None:
        cached = _ask_once(model, key, store.read)
        if cached is not None:
            return cached

    indexer = _Indexer(model, chosen, exemplars)
    if store is not None:
        indexer.resume(_ask_once(model, key, store.read_unfinished))
    pass_tokens = _ask_once(model, key, lambda: runner.budget(model))
    passes = _passes(model, passages, window, pass_tokens, skip=indexer.tally.windows)
    with progress("Indexing", sum(map(len, passages)), "character") as bar:
        indexer.index(passes, store, report=lambda done: bar.update(done.characters_read - bar.n))

    tensors = statistics.summarise(indexer.tally.statistics, indexer.tally.tokens)
    tensors["neurons"] = torch.tensor([(neuron.layer, neuron.index) for neuron in chosen])
    source = AtlasSource(
        model=source_name(model),
        revision=model.revision,
        fingerprint=weights_hash,
        text=text_hash,
        tokens=indexer.tally.tokens,
        window=int(window),
    )
    finished = assemble_atlas(model, source, tensors)
    if store is not None:
        store.write(finished)
    return finished


def resolve_atlas(model: Model, users_atlas: Atlas | None) -> Atlas:
    """The user's atlas, which must be this model's, or else the default one."""
    if users_atlas is None:
        return atlas(model)
    if not isinstance(users_atlas, Atlas):
        raise WorkbenchError(f"atlas must come from wb.atlas or wb.Atlas.load, not be {users_atlas!r:.80}.")
    users_atlas.check(model)
    return users_atlas


def _cache_key(
    model: Model, weights_hash: str, text_hash: str, neurons: list[Neuron], exemplars: int, window: int
) -> str:
    of_model = [weights_hash, config_text(model), str(model.hf.dtype), model.device.type]
    of_tokenizer = [sorted(model.tokenizer.get_vocab().items()), model.encoder.bos_ids]
    return hash_items([FORMAT.version, *of_model, of_tokenizer, text_hash, by_site(neurons), exemplars, window])[:32]


def _ask_once(model: Model, key: str, ask: Callable[[], T]) -> T:
    """One answer for all, to a question about the disk or the memory. It decides which rounds there are."""
    (answer,) = in_parts(model, [key], lambda _: ask())
    return answer


class _Pass(NamedTuple):
    """Consecutive windows that fit in one forward pass."""

    windows: list[Tokens]
    characters_read: int  # of the whole corpus, by its end


def _passes(model: Model, passages: list[str], window: int, pass_tokens: int, skip: int) -> Iterator[_Pass]:
    """The corpus after its first `skip` windows. It is tokenised as the passes are asked for."""
    characters_read = 0

    def pieces() -> Iterator[str]:
        nonlocal characters_read
        for piece in in_pieces(passages, window):
            yield piece
            characters_read += len(piece)

    windows: list[Tokens] = []
    n_tokens = 0
    for next_window in islice(text_windows(model, pieces(), window), skip, None):
        if windows and n_tokens + len(next_window.ids) > pass_tokens:
            yield _Pass(windows, characters_read)
            windows = []
            n_tokens = 0
        windows.append(next_window)
        n_tokens += len(next_window.ids)
    if windows:
        yield _Pass(windows, characters_read)


class _Indexer:
    """Gathers statistics. Wherever Ctrl-C strikes, `tally` holds a number of leading windows, each of them once."""

    def __init__(self, model: Model, neurons: list[Neuron], exemplars: int) -> None:
        self._model = model
        self._neurons = neurons
        self._exemplars = exemplars
        self._indexes = by_site(neurons)
        self.tally = Tally(statistics.new_statistics(len(neurons), exemplars, model.device), windows=0, tokens=0)

    def resume(self, unfinished: Tally | None) -> None:
        """Goes on from an interrupted call, if there was one."""
        if unfinished is not None:
            self._take_over(unfinished)

    def index(self, passes: Iterator[_Pass], store: AtlasCache | None, report: Callable[[_Pass], None]) -> None:
        """Adds all the passes, a round at a time. It saves the tally now and then, and on Ctrl-C."""
        last_saved = time.monotonic()
        try:
            while round_of_passes := list(islice(passes, _PASSES_PER_ROUND)):
                if store is not None and time.monotonic() - last_saved > _SAVE_EVERY:
                    store.write_unfinished(self.tally)
                    last_saved = time.monotonic()
                self._add_round(round_of_passes, report)
        except KeyboardInterrupt:
            if store is not None:
                store.write_unfinished(self.tally)
            raise

    def _add_round(self, passes: list[_Pass], report: Callable[[_Pass], None]) -> None:
        """Each part of the round gets a tally of its own, and those are merged into the running one.

        A part that is the whole round carries the running tally on instead, which saves the memory of a second one.
        """

        def index_part(part: Sequence[_Pass]) -> Tally:
            is_whole_round = len(part) == len(passes)
            indexer = self if is_whole_round else _Indexer(self._model, self._neurons, self._exemplars)
            for one_pass in part:
                indexer._add(one_pass.windows)
                report(one_pass)
            return indexer.tally

        tallies = in_parts(self._model, passes, index_part)
        with deferred_interrupts():
            if len(tallies) == 1:
                self._take_over(tallies[0])
            else:
                for tally in tallies:
                    statistics.merge(self.tally.statistics, tally.statistics)
                    self._count(tally.windows, tally.tokens)

    def _add(self, windows: list[Tokens]) -> None:
        batches = list(iter_activations(self._model, windows, list(self._indexes), label=None))
        with deferred_interrupts():  # Ctrl-C in here would leave these windows counted in only some layers
            for batch, activations in batches:
                start = 0
                for site, indexes in self._indexes.items():
                    values = activations[site]  # [node, neuron]
                    if len(indexes) < values.shape[1]:
                        values = values[:, indexes]
                    rows = self.tally.statistics.rows(start, start + len(indexes))
                    statistics.add(rows, values.to(self._model.device).float(), batch.layout.ids.flatten(), batch.nodes)
                    start += len(indexes)
            self._count(len(windows), sum(len(window.ids) - 1 for window in windows))
        check_finite(self.tally.statistics.sums)
        check_finite(self.tally.statistics.squares)

    def _count(self, windows: int, tokens: int) -> None:
        self.tally = Tally(self.tally.statistics, self.tally.windows + windows, self.tally.tokens + tokens)

    def _take_over(self, tally: Tally) -> None:
        """Makes a tally the running one, on the model's device."""
        for ours, theirs in zip(self.tally.statistics, tally.statistics, strict=True):
            ours.copy_(theirs)
        self.tally = Tally(self.tally.statistics, tally.windows, tally.tokens)
