"""Training examples as a task: predict every token of a text, or the replies of a conversation."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from workbench.core.packing import Batch
from workbench.core.templates import render_replies
from workbench.core.tokens import Encoder, Tokens
from workbench.inputs.examples import Example
from workbench.loading.model import Model
from workbench.measure.continuations import ContinuationTask
from workbench.support.errors import WorkbenchError, naming

_CLOSING = 2  # the token that ends a reply is looked for among this many after it


class ExampleTask(ContinuationTask):
    """The examples at some `rows`, tokenised. Build one for each batch, so that no more are held as tokens."""

    def __init__(self, model: Model, examples: Sequence[Example], rows: Iterable[int]) -> None:
        encoded = []
        for row in rows:
            with naming(f"Example {row + 1}"):
                encoded.append((row, *_encode(model.encoder, examples[row])))
        encoded.sort(key=lambda each: len(each[1]))  # rows of similar lengths need little padding
        self.rows, self.places = [row for row, _, _ in encoded], [places for _, _, places in encoded]
        super().__init__(
            model,
            (Tokens(ids[: places[-1]], places[0]) for _, ids, places in encoded),
            (places[0] for places in self.places),
            (tuple(ids[place] for place in places) for _, ids, places in encoded),
        )

    def predictions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        nodes = [
            path[torch.tensor(self.places[row]) - 1 - batch.cached]
            for row, path in zip(batch.rows, batch.nodes, strict=True)
        ]
        return torch.cat(nodes), torch.tensor([token for row in batch.rows for token in self.targets[row]])


def count_targets(model: Model, examples: Sequence[Example]) -> list[int]:
    """How many tokens each example has to learn. It raises the error of the first that the model cannot take."""
    return [len(ExampleTask(model, examples, [row]).targets[0]) for row in range(len(examples))]


def _encode(encoder: Encoder, example: Example) -> tuple[tuple[int, ...], list[int]]:
    """Its tokens, and the places of those to learn."""
    if isinstance(example, str):
        ids = encoder.bos_ids + tuple(encoder.text(example))
        places = list(range(1, len(ids)))
    else:
        text, spans = render_replies(encoder.tokenizer, example, encoder.template_args)
        (ids, offsets), places = encoder.with_offsets(text), []
        special = {*encoder.tokenizer.all_special_ids, *encoder.tokenizer.added_tokens_decoder}
        for start, end in spans:
            own = [at for at, (first, last) in enumerate(offsets) if at and first < end and last > start]
            after = range(own[-1] + 1, min(own[-1] + 1 + _CLOSING, len(ids))) if own else range(0)
            places += [*own, *after[: next((n for n, at in enumerate(after, 1) if ids[at] in special), 0)]]
    if not places:
        raise WorkbenchError("It has only one token, so there is nothing to predict. Remove it, or lengthen it.")
    if encoder.context is not None and places[-1] >= encoder.context:
        raise WorkbenchError(
            f"It has {len(ids):,} tokens, but the model's context holds {encoder.context:,}. Split it."
        )
    return ids, places
