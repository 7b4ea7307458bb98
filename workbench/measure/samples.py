"""Text that a model samples for itself, where the user gives none to calibrate or train on. It is cached."""

import hashlib
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor

from workbench.core.tokens import Tokens
from workbench.inputs.cases import chat
from workbench.inputs.domains import CHAT, bundled
from workbench.loading.model import Model
from workbench.loading.weights import config_text, fingerprint
from workbench.measure.decoding import Ids, decode
from workbench.measure.mixing import interleave
from workbench.support.errors import WorkbenchError
from workbench.support.formats import Format, Schema
from workbench.support.progress import progress, say
from workbench.support.storage import cache_folder, write_json

_OPENINGS, _CONTINUED = 54, 96  # how many a round continues, and by how many tokens. A round is one file of the cache


class _Samples(Schema):
    ids: list[list[int]]


FORMAT = Format("workbench.samples", 1, _Samples, "sampled text", "Delete it.")


def openings(model: Model, window: int) -> dict[str, list[Ids]]:
    """By domain, the bundled starts of documents. Questions, in its template, are only for a model that has one."""
    encoder, found = model.encoder, defaultdict(list)
    room = max(min(window, encoder.context or window) // 2, len(encoder.bos_ids) + 1)
    for record in bundled("openings.jsonl"):
        if record["domain"] != CHAT:
            found[record["domain"]].append((*encoder.bos_ids, *encoder.text(record["text"]))[:room])
            continue
        with suppress(WorkbenchError):
            if len(ids := encoder.prompt(chat(record["text"])).ids) <= room:
                found[CHAT].append(ids)
    return dict(found)


def continued_windows(
    model: Model, starts: Mapping[str, list[Ids]], window: int, seed: int, weights: Mapping[str, float] | None = None
) -> Iterator[tuple[str, Tokens]]:
    """(domain, window): the model continues one opening after another, at temperature 1. They never run out."""
    prompts = interleave({name: cycle(own) for name, own in starts.items()}, lambda _: 1, weights)
    longest = max(len(ids) for own in starts.values() for ids in own)
    new = max(min(_CONTINUED, min(window, model.encoder.context or window) - longest), 1)
    count, identity = min(_OPENINGS, sum(map(len, starts.values()))), f"{fingerprint(model)} {config_text(model)}"
    for number in itertools.count():
        names, rows = zip(*islice(prompts, count), strict=True)
        sample = partial(_continue, model, rows, new, random.Random(f"{seed} {number}").getrandbits(63))
        found = _cached(model, f"{identity} {rows} {new} {seed}", number, count, range(2, longest + new + 1), sample)
        yield from zip(names, found, strict=True)


def _cached(
    model: Model, key: str, number: int, count: int, lengths: Container[int], sample: Callable[[], list[list[int]]]
) -> list[Tokens]:
    """One round of sampling. If its file is missing, damaged or of another version, it is sampled again."""
    path = cache_folder() / "samples" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}-{number}.json"
    rows, vocabulary = [], model.encoder.vocabulary
    with suppress(WorkbenchError):
        rows = FORMAT.read(path).ids
    if len(rows) != count or not all(len(row) in lengths and 0 <= min(row) <= max(row) < vocabulary for row in rows):
        rows = sample()
        try:
            write_json(path, FORMAT.header | {"ids": rows}, overwrite=True)
        except WorkbenchError as error:
            say(f"The sampled text is not cached. {error}")
    return [Tokens(tuple(row), len(row)) for row in rows]


def draw_tokens(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One random number for each row, where `torch.multinomial` takes one for each token of the vocabulary."""
    shares = logits.cpu().softmax(1).cumsum(1)
    return torch.searchsorted(shares, torch.rand(len(shares), 1, generator=generator) * shares[:, -1:])[:, 0]


def _continue(model: Model, prompts: Sequence[Ids], new: int, seed: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(seed)

    def draw(logits: Tensor, rows: list[int]) -> Tensor:
        bar.update(len(rows))
        return draw_tokens(logits[:, : len(model.tokenizer)], generator)

    with progress("Sampling text from the model", len(prompts) * new, "token") as bar:
        found = {row: ids for batch in decode(model, prompts, [new] * len(prompts), draw) for row, ids in batch.items()}
    return [[*prompt, *found[row]] for row, prompt in enumerate(prompts)]
