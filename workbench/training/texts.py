"""The text of a distillation: what is held out, and endless batches of the rest, in set shares of its domains."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from workbench.core.tokens import Tokens
from workbench.inputs.domains import UNNAMED, Domains
from workbench.loading.model import Model
from workbench.measure.mixing import interleave
from workbench.measure.samples import continued_windows, openings
from workbench.measure.windows import count_tokens, take, text_windows
from workbench.support.errors import WorkbenchError, check_number, did_you_mean, naming

HELD_OUT = 2048  # tokens, or a fifth of a shorter text
_RESERVED = 3  # openings of each domain whose continuations are held out


@dataclass(frozen=True)
class Drawn(Tokens):
    domain: int = 0


class Texts(NamedTuple):
    held_out: list[Tokens]
    batches: Iterator[list[Drawn]]


def domain_names(teacher: Model, domains: Domains | None, window: int) -> list[str]:
    return list(openings(teacher, window) if domains is None else domains)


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


def digest(passages: Iterable[str]) -> str:
    found = hashlib.sha256()
    for passage in passages:
        found.update(f"{len(passage)} {passage}".encode(errors="replace"))
    return found.hexdigest()


def sampled_texts(teacher: Model, shares: Mapping[str, float], window: int, size: int, seed: int) -> Texts:
    """The teacher continues the bundled openings. Those of the held-out text are never trained on."""
    starts = openings(teacher, window)
    reserved = {name: own[: min(_RESERVED, len(own) - 1)] for name, own in starts.items()}
    first = continued_windows(teacher, reserved, window, seed)
    held_out = [next(first)[1] for own in reserved.values() for _ in own]
    others = {name: own[len(reserved[name]) :] for name, own in starts.items()}
    return Texts(held_out, _batches(continued_windows(teacher, others, window, seed, shares), list(shares), size))


def given_texts(
    teacher: Model,
    domains: Mapping[str, list[str] | None],
    shares: Mapping[str, float],
    window: int,
    size: int,
    seed: int,
) -> Texts:
    """Some of each domain is held out, even if it has no share. None stands for the samples of recipe 1."""
    held_out, streams = [], {}
    for name, passages in domains.items():
        with naming(f"The domain {name!r}") if name != UNNAMED else nullcontext():
            own, streams[name] = _hold_out(teacher, passages, window, max(HELD_OUT // len(domains), 2), seed)
        held_out += own
    return Texts(held_out, _batches(interleave(streams, lambda each: len(each.ids), shares), list(shares), size))


def _hold_out(
    teacher: Model, passages: list[str] | None, window: int, most: int, seed: int
) -> tuple[list[Tokens], Iterator[Tokens]]:
    """The held-out windows, and an endless iterator over the others."""

    def source() -> Iterator[Tokens]:
        return text_windows(teacher, passages, window=window, seed=seed)

    count = most if passages is None else count_tokens(take(source(), 5 * most)) // 5
    first = source()
    held_out = take(first, count)
    reserved = {each.ids for each in held_out}  # a text may repeat itself
    if not held_out or all(each.ids in reserved for each in first):
        raise WorkbenchError("Too little text to train on and to hold some out. Give more, or leave it out.")

    def others() -> Iterator[Tokens]:
        while True:
            windows = source()
            take(windows, count)
            yield from (each for each in windows if each.ids not in reserved)

    return held_out, others()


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
