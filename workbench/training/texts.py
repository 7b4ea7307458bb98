"""The text of a distillation: what is held out, and endless batches of the rest, in set shares of its domains."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import NamedTuple

from workbench.core.tokens import Tokens
from workbench.inputs.domains import UNNAMED, Domains, read_domains
from workbench.inputs.text import Text
from workbench.loading.model import Model
from workbench.measure.mixing import interleave
from workbench.measure.samples import continued_windows, openings
from workbench.measure.windows import count_tokens, take, text_windows
from workbench.support.errors import WorkbenchError, check_number, did_you_mean, naming

HELD_OUT = 2048  # tokens, or a fifth of a shorter text
_RESERVED = 3  # openings of each domain whose continuations are held out
_OWN_DRAW = 1 << 32  # added to the seed, so that the held-out text is not what pruning calibrated on


@dataclass(frozen=True)
class Drawn(Tokens):
    domain: int = 0


class Texts(NamedTuple):
    held_out: list[Tokens]
    batches: Iterator[list[Drawn]]


class Corpus:
    """A run's domains and their shares. The user's text is read at once, and nothing is sampled before `draw`."""

    def __init__(
        self, teacher: Model, text: Text | None, window: int, weights: Mapping[str, float] | None = None
    ) -> None:
        self.teacher, self.window = teacher, window
        self.domains = Domains() if text is None else read_domains(text)
        self.starts = openings(teacher, window) if text is None else {}
        self.names = list(self.domains or self.starts)
        self.shares = check_weights(dict.fromkeys(self.names, 1) if weights is None else weights, self.names)

    def passages(self) -> Iterator[str]:
        return chain.from_iterable(self.domains.values())

    def draw(self, size: int, seed: int) -> Texts:
        """The held-out windows, and batches of `size` tokens. Even a domain with no share has some held out."""
        held_out, windows = (self._sampled if self.starts else self._given)(seed + _OWN_DRAW)
        return Texts(held_out, _batches(windows, self.names, size))

    def _sampled(self, seed: int) -> tuple[list[Tokens], Iterator[tuple[str, Tokens]]]:
        """The teacher continues the bundled openings. Those of the held-out text are never trained on."""
        reserved = {name: own[: min(_RESERVED, len(own) - 1)] for name, own in self.starts.items()}
        first = continued_windows(self.teacher, reserved, self.window, seed)
        held_out = [next(first)[1] for own in reserved.values() for _ in own]
        others = {name: own[len(reserved[name]) :] for name, own in self.starts.items()}
        return held_out, continued_windows(self.teacher, others, self.window, seed, self.shares)

    def _given(self, seed: int) -> tuple[list[Tokens], Iterator[tuple[str, Tokens]]]:
        """A domain that is too short to spare any text is trained on whole."""

        def windows(name: str) -> Iterator[Tokens]:
            return text_windows(self.teacher, self.domains[name], self.window, seed=seed)

        def others(name: str) -> Iterator[Tokens]:
            return (each for each in islice(windows(name), len(held_out[name]), None) if each.ids not in reserved)

        held_out, reserved, most = {}, set[tuple[int, ...]](), max(HELD_OUT // len(self.names), 2)
        for name in self.names:
            with naming(f"The domain {name!r}") if name != UNNAMED else nullcontext():
                own = take(windows(name), count_tokens(take(windows(name), 5 * most)) // 5)
            # A text may repeat itself. The last held-out window was cut short, so copies are known by its whole form.
            copies = {each.ids for each in islice(windows(name), len(own))}
            can_spare = any(each.ids not in copies for each in windows(name))
            held_out[name] = own if can_spare else []
            reserved |= copies if can_spare else set()
        if not any(held_out.values()):
            raise WorkbenchError("Too little text to train on and to hold some out; copies count once. Give more.")
        for name in self.names:
            if self.shares[name] and not any(others(name)):
                raise WorkbenchError(f"The domain {name!r} only repeats what another holds out. Leave it out.")
        streams = {name: chain.from_iterable(map(others, repeat(name))) for name in self.names if self.shares[name]}
        return list(chain(*held_out.values())), interleave(streams, lambda each: len(each.ids), self.shares)


def text_digest(passages: Iterable[str]) -> str:
    found = hashlib.sha256()
    for passage in passages:
        found.update(f"{len(passage)} {passage}".encode(errors="replace"))
    return found.hexdigest()


def check_weights(given: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    """Each domain's share. One that is not named gets none."""
    for name, weight in given.items():
        if name not in names:
            raise WorkbenchError(
                f"There is a weight for {name!r}, which is not among the domains: {', '.join(names)}."
                f"{did_you_mean(str(name), names)} To name domains, give the text as a dict."
            )
        if check_number(f"The weight of {name!r}", weight) < 0:
            raise WorkbenchError(f"The weight of {name!r} is {weight}. Give 0 or more.")
    if not (total := sum(given.values())):
        raise WorkbenchError("No domain has a weight above 0. Give one some weight.")
    return {name: float(given.get(name, 0) / total) for name in names}


def _batches(windows: Iterator[tuple[str, Tokens]], names: list[str], size: int) -> Iterator[list[Drawn]]:
    """The last window of each batch is cut short, so that the batch holds `size` tokens."""
    while True:
        batch, room = [], size
        while room > 1:
            name, window = next(windows)
            ids = window.ids[:room]
            batch.append(Drawn(ids, len(ids), domain=names.index(name)))
            room -= len(ids)
        yield batch
