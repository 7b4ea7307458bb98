"""Text by domain, such as prose and code: the user's, the bundled files, or what a model samples for itself."""

import hashlib
import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from workbench import Model, WorkbenchError, chat, data_path
from workbench.toolkit import (
    Format,
    Schema,
    Text,
    Tokens,
    cache_folder,
    config_text,
    decode,
    draw_tokens,
    fingerprint,
    naming,
    progress,
    read_text,
    say,
    write_json,
)

CHAT = "chat"  # the bundled domain that is written in a model's chat template
UNNAMED = "text"  # the domain of a text that was given no name
_ROUND_OPENINGS = 54  # how many openings one round of sampling continues. A round is one file of the cache
_NEW_TOKENS = 96  # by how many tokens

T = TypeVar("T")
Opening = tuple[int, ...]  # token ids


class Domains(dict[str, list[str]]):
    """The passages of texts that have been read, by name. Reading them again changes nothing."""

    def passages(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.values())


def read_domains(source: Text) -> Domains:
    """A mapping gives a text for each name. Any other text, and a mapping with the key "text", is one domain."""
    if isinstance(source, Domains):
        return source
    if not isinstance(source, Mapping) or not source or UNNAMED in source:
        return Domains({UNNAMED: read_text(source)})
    domains = Domains()
    for name, text in source.items():
        with naming(f"The domain {name!r}"):
            if text is None:
                raise WorkbenchError("It is None. Give its text, or leave it out.")
            domains[str(name)] = read_text(text)
    return domains


def bundled(name: str) -> list[dict[str, str]]:
    """The records of a bundled JSON Lines file, each of which names its domain."""
    with data_path(name).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def count_tokens(windows: Iterable[Tokens]) -> int:
    return sum(len(window.ids) for window in windows)


def interleave(
    sources: Mapping[str, Iterable[T]], size: Callable[[T], int], shares: Mapping[str, float] | None = None
) -> Iterator[tuple[str, T]]:
    """(name, item), each from the source that is furthest behind its share of the total size. Shares default to equal.

    A source that runs out leaves its share to the others.
    """
    if shares is None:
        shares = dict.fromkeys(sources, 1.0)
    iterators = {name: iter(source) for name, source in sources.items() if shares.get(name)}
    drawn = dict.fromkeys(iterators, 0.0)  # the size so far, divided by the share
    while drawn:
        name = min(drawn, key=lambda source: drawn[source])
        item = next(iterators[name], None)
        if item is None:
            del drawn[name]
        else:
            drawn[name] += size(item) / shares[name]
            yield name, item


def mix_windows(
    sources: Mapping[str, Iterable[Tokens]], shares: Mapping[str, float] | None = None
) -> Iterator[tuple[str, Tokens]]:
    """(name, window), so that each source gets its share of the tokens."""
    return interleave(sources, lambda window: len(window.ids), shares)


def fitting_context(model: Model, window: int) -> int:
    """A window's length, or the model's context if that is shorter."""
    return min(window, model.encoder.context or window)


class _Samples(Schema):
    ids: list[list[int]]


FORMAT = Format("workbench.samples", 1, _Samples, "sampled text", "Delete it.")


def read_openings(model: Model, window: int) -> dict[str, list[Opening]]:
    """By domain, the bundled starts of documents. Questions, in its template, are only for a model that has one."""
    encoder = model.encoder
    longest = max(fitting_context(model, window) // 2, len(encoder.bos_ids) + 1)
    openings: dict[str, list[Opening]] = {}
    for record in bundled("openings.jsonl"):
        if record["domain"] == CHAT:
            with suppress(WorkbenchError):
                ids = encoder.prompt(chat(record["text"])).ids
                if len(ids) <= longest:
                    openings.setdefault(CHAT, []).append(ids)
        else:
            ids = (*encoder.bos_ids, *encoder.text(record["text"]))
            openings.setdefault(record["domain"], []).append(ids[:longest])
    return openings


def sample_windows(
    model: Model,
    openings: Mapping[str, list[Opening]],
    window: int,
    seed: int,
    shares: Mapping[str, float] | None = None,
) -> Iterator[tuple[str, Tokens]]:
    """(domain, window): the model continues one opening after another, at temperature 1. They never run out.

    Each round is cached. If its file is missing, damaged or of another version, it is sampled again.
    """
    cycles = {domain: itertools.cycle(starts) for domain, starts in openings.items()}
    in_turns = interleave(cycles, lambda opening: 1, shares)
    lengths = [len(opening) for opening in itertools.chain.from_iterable(openings.values())]
    round_size = min(_ROUND_OPENINGS, len(lengths))
    new_tokens = max(min(_NEW_TOKENS, fitting_context(model, window) - max(lengths)), 1)
    identity = f"{fingerprint(model)} {config_text(model)}"

    for number in itertools.count():
        chosen = list(itertools.islice(in_turns, round_size))
        prompts = tuple(opening for _, opening in chosen)
        key = hashlib.sha256(f"{identity} {prompts} {new_tokens} {seed}".encode()).hexdigest()
        path = cache_folder() / "samples" / f"{key[:32]}-{number}.json"
        rows = _read_round(path, round_size, max(lengths) + new_tokens, model.encoder.vocabulary)
        if rows is None:
            rows = _continue(model, prompts, new_tokens, random.Random(f"{seed} {number}").getrandbits(63))
            _write_round(path, rows)
        for (domain, _), ids in zip(chosen, rows, strict=True):
            yield domain, Tokens(tuple(ids), len(ids))


def _read_round(path: Path, n_rows: int, longest: int, vocabulary: int) -> list[list[int]] | None:
    """The cached rows of token ids, unless they could not have been sampled."""
    try:
        rows = FORMAT.read(path).ids
    except WorkbenchError:
        return None
    if len(rows) != n_rows:
        return None
    for ids in rows:
        if not 2 <= len(ids) <= longest or min(ids) < 0 or max(ids) >= vocabulary:
            return None
    return rows


def _write_round(path: Path, rows: list[list[int]]) -> None:
    try:
        write_json(path, FORMAT.header | {"ids": rows}, overwrite=True)
    except WorkbenchError as error:
        say(f"The sampled text is not cached. {error}")


def _continue(model: Model, prompts: Sequence[Opening], new_tokens: int, seed: int) -> list[list[int]]:
    """Each prompt, followed by the tokens that the model samples after it."""
    generator = torch.Generator().manual_seed(seed)
    continuations = {}
    with progress("Sampling text from the model", len(prompts) * new_tokens, "token") as bar:

        def draw(logits: Tensor, rows: list[int]) -> Tensor:
            bar.update(len(rows))
            return draw_tokens(logits[:, : len(model.tokenizer)], generator)

        for by_row in decode(model, prompts, [new_tokens] * len(prompts), draw):
            continuations.update(by_row)
    return [[*prompt, *continuations[row]] for row, prompt in enumerate(prompts)]
