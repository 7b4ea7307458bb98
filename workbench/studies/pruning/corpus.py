"""The text of a distillation: what is held out, and endless batches of the rest, in set shares of its domains."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from workbench import Model, WorkbenchError
from workbench.studies.pruning.texts import (
    UNNAMED,
    Domains,
    count_tokens,
    mix_windows,
    read_domains,
    read_openings,
    sample_windows,
)
from workbench.toolkit import Text, Tokens, check_number, did_you_mean, naming, take, text_windows

HELD_OUT = 2048  # tokens, or a fifth of a shorter text
_HELD_OUT_OPENINGS = 3  # of each domain, when the teacher samples the text
_SEED_OFFSET = 1 << 32  # so that the held-out text is not what pruning calibrated on

NamedWindows = Iterator[tuple[str, Tokens]]  # each with its domain's name


@dataclass(frozen=True)
class DomainWindow(Tokens):
    domain: int = 0  # its place in `Corpus.names`


class TrainingText(NamedTuple):
    held_out: list[Tokens]
    batches: Iterator[list[DomainWindow]]  # they never run out


class Corpus:
    """A run's domains and their shares. The user's text is read at once, and nothing is sampled before `draw`."""

    def __init__(
        self, teacher: Model, text: Text | None, window: int, weights: Mapping[str, float] | None = None
    ) -> None:
        self.teacher = teacher
        self.window = window
        self.domains = Domains() if text is None else read_domains(text)
        self.openings = read_openings(teacher, window) if text is None else {}
        self.names = list(self.domains or self.openings)
        if weights is None:
            weights = dict.fromkeys(self.names, 1)
        self.shares = _as_shares(weights, self.names)

    def draw(self, batch_tokens: int, seed: int) -> TrainingText:
        """The held-out windows, and batches of the others. Even a domain with no share has some held out."""
        if self.openings:
            held_out, windows = self._split_samples(seed + _SEED_OFFSET)
        else:
            held_out, windows = self._split_user_text(seed + _SEED_OFFSET)
        return TrainingText(held_out, self._batches(windows, batch_tokens))

    def _split_samples(self, seed: int) -> tuple[list[Tokens], NamedWindows]:
        """The teacher continues the bundled openings. Those of the held-out text are never trained on."""
        reserved, others = {}, {}
        for name, openings in self.openings.items():
            count = min(_HELD_OUT_OPENINGS, len(openings) - 1)
            reserved[name] = openings[:count]
            others[name] = openings[count:]
        n_reserved = sum(len(openings) for openings in reserved.values())
        samples = sample_windows(self.teacher, reserved, self.window, seed)
        held_out = [window for _, window in islice(samples, n_reserved)]
        return held_out, sample_windows(self.teacher, others, self.window, seed, self.shares)

    def _split_user_text(self, seed: int) -> tuple[list[Tokens], NamedWindows]:
        """Each domain's first windows are held out. One that is too short to spare any is trained on whole."""
        held_out: list[Tokens] = []
        n_held_out = dict.fromkeys(self.names, 0)
        reserved: set[tuple[int, ...]] = set()  # a text may repeat itself, and copies of these are not trained on
        for name in self.names:
            first_fifth = self._first_fifth(name, seed)
            # The last of them was cut short, and its copies are known by its whole form.
            whole_forms = {window.ids for window in islice(self._windows(name, seed), len(first_fifth))}
            can_spare = any(window.ids not in whole_forms for window in self._windows(name, seed))
            if can_spare:
                held_out += first_fifth
                n_held_out[name] = len(first_fifth)
                reserved |= whole_forms
        if not held_out:
            raise WorkbenchError("Too little text to train on and to hold some out; copies count once. Give more.")

        def one_epoch(name: str) -> Iterator[Tokens]:
            for window in islice(self._windows(name, seed), n_held_out[name], None):
                if window.ids not in reserved:
                    yield window

        def all_epochs(name: str) -> Iterator[Tokens]:
            while True:
                yield from one_epoch(name)

        sources = {}
        for name in self.names:
            if not self.shares[name]:
                continue
            if next(one_epoch(name), None) is None:
                raise WorkbenchError(f"The domain {name!r} only repeats what another holds out. Leave it out.")
            sources[name] = all_epochs(name)
        return held_out, mix_windows(sources, self.shares)

    def _windows(self, name: str, seed: int) -> Iterator[Tokens]:
        return text_windows(self.teacher, self.domains[name], self.window, seed=seed)

    def _first_fifth(self, name: str, seed: int) -> list[Tokens]:
        """A fifth of a domain, or its part of `HELD_OUT` if that is less."""
        most = max(HELD_OUT // len(self.names), 2)
        with nullcontext() if name == UNNAMED else naming(f"The domain {name!r}"):
            available = count_tokens(take(self._windows(name, seed), 5 * most))
            return take(self._windows(name, seed), available // 5)

    def _batches(self, windows: NamedWindows, batch_tokens: int) -> Iterator[list[DomainWindow]]:
        """The last window of each batch is cut short, so that the batch holds `batch_tokens` tokens."""
        while True:
            batch = []
            room = batch_tokens
            while room > 1:
                name, window = next(windows)
                ids = window.ids[:room]
                batch.append(DomainWindow(ids, len(ids), domain=self.names.index(name)))
                room -= len(ids)
            yield batch


def _as_shares(weights: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    """Each domain's share. One that has no weight gets none."""
    for name, weight in weights.items():
        if name not in names:
            raise WorkbenchError(
                f"There is a weight for {name!r}, which is not among the domains: {', '.join(names)}."
                f"{did_you_mean(str(name), names)} To name domains, give the text as a dict."
            )
        if check_number(f"The weight of {name!r}", weight) < 0:
            raise WorkbenchError(f"The weight of {name!r} is {weight}. Give 0 or more.")
    total = sum(weights.values())
    if not total:
        raise WorkbenchError("No domain has a weight above 0. Give one some weight.")
    return {name: float(weights.get(name, 0) / total) for name in names}
