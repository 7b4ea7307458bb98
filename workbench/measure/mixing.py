"""Drawing from several domains in set proportions."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")


def interleave(
    sources: Mapping[str, Iterable[T]], size: Callable[[T], int], weights: Mapping[str, float] | None = None
) -> Iterator[tuple[str, T]]:
    """(name, item), each from the source that is furthest behind its share of the total size. Shares default to equal.

    A source that runs out leaves its share to the others.
    """
    shares = dict.fromkeys(sources, 1.0) if weights is None else weights
    streams = {name: iter(source) for name, source in sources.items() if shares.get(name)}
    drawn = dict.fromkeys(streams, 0.0)
    while drawn:
        name = min(drawn, key=drawn.__getitem__)
        if (item := next(streams[name], None)) is None:
            del drawn[name]
        else:
            drawn[name] += size(item) / shares[name]
            yield name, item
