"""Training examples as a task: predict every token of a text, or the replies of a conversation."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.cases.conversations import Conversation
from workbench.cases.examples import Completion, Example, teaches
from workbench.cases.spacing import spaced
from workbench.measure.continuations import ContinuationTask
from workbench.model.model import Model
from workbench.model.templates import between_turns, leading_token
from workbench.running.decoding import end_tokens
from workbench.running.packing import Batch, Tokens
from workbench.support.errors import WorkbenchError, naming
from workbench.training.masks import Span, render_replies

# How a model that has no chat template reads an instruction.
INSTRUCTIONS = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ '### Instruction:\n' + m.content + '\n\n### Response:\n' }}"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}{{ m.content + '\n\n' }}{% endif %}{% endfor %}"
)


class _EncodedExample(NamedTuple):
    ids: tuple[int, ...]
    places: list[int]  # of the tokens that are learned


class ExampleTask(ContinuationTask):
    """The examples at some `rows`, tokenised. Build one for each batch, so that no more are held as tokens.

    The task has an order of its own, and `task.rows` says which example each of its sequences is.
    """

    def __init__(self, model: Model, examples: Sequence[Example], rows: Iterable[int]) -> None:
        rows = list(rows)
        encoded = {row: _encode_row(model, examples, row) for row in rows}
        self.rows = sorted(rows, key=lambda row: len(encoded[row].ids))  # similar lengths need little padding
        self.places = [encoded[row].places for row in self.rows]
        sequences, starts, targets = [], [], []
        for row in self.rows:
            ids, places = encoded[row]
            sequences.append(Tokens(ids[: places[-1]], places[0]))  # the last token to learn is never an input
            starts.append(places[0])
            targets.append(tuple(ids[place] for place in places))
        super().__init__(model, sequences, starts, targets)

    @staticmethod
    def checked_rows(model: Model, examples: Sequence[Example]) -> list[int]:
        """The rows of the examples that are not marked as bad. It is an error if the model cannot take one of them."""
        rows = [row for row, example in enumerate(examples) if teaches(example)]
        for row in rows:
            _encode_row(model, examples, row)
        return rows

    def predictions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        nodes = []
        targets: list[int] = []
        for row, path in zip(batch.rows, batch.nodes, strict=True):
            nodes.append(path[torch.tensor(self.places[row]) - 1 - batch.cached])
            targets += self.targets[row]
        return torch.cat(nodes), torch.tensor(targets)


def _encode_row(model: Model, examples: Sequence[Example], row: int) -> _EncodedExample:
    context = model.encoder.context
    with naming(f"Example {row + 1}"):
        ids, places = _encode(model, examples[row])
        if not places:
            raise WorkbenchError("It has only one token, so there is nothing to predict. Remove it, or lengthen it.")
        if context is not None and places[-1] >= context:
            raise WorkbenchError(f"It has {len(ids):,} tokens, but the model's context holds {context:,}. Split it.")
    return _EncodedExample(ids, places)


def _encode(model: Model, example: Example) -> _EncodedExample:
    encoder = model.encoder
    if isinstance(example, str):
        ids = encoder.bos_ids + tuple(encoder.text(example))
        return _EncodedExample(ids, list(range(1, len(ids))))

    has_template = isinstance(example, Conversation) and encoder.tokenizer.chat_template
    bos_ids = () if has_template else encoder.bos_ids  # a template writes its own
    text, spans = render_example(model, example)
    ids, offsets = encoder.with_offsets(text)
    places = []
    for place, (token_start, token_end) in enumerate(offsets, len(bos_ids)):
        is_learned = any(token_start < end and token_end > start for start, end in spans)
        if is_learned and place > 0:  # nothing predicts the first token
            places.append(place)
    return _EncodedExample(bos_ids + ids, places)


def render_example(model: Model, example: Completion | Conversation) -> tuple[str, list[Span]]:
    """Its text, and the spans of it that are learned."""
    tokenizer = model.tokenizer
    if isinstance(example, Completion):
        completion = example.completion if example.verbatim else spaced(example.prompt, example.completion)
        text = example.prompt + completion + (tokenizer.eos_token or "")
        return text, [(len(example.prompt), len(text))]

    arguments = model.template_args if example.template_args is None else example.template_args
    if not tokenizer.chat_template:
        if not example.is_instruction:
            raise WorkbenchError("This model has no chat template. Give the examples as strings, or use a chat model.")
        arguments = {"chat_template": INSTRUCTIONS}
    _, between = between_turns(tokenizer, arguments)
    return render_replies(tokenizer, example, arguments, _stop_texts(model, between), between)


def _stop_texts(model: Model, between: str) -> list[str]:
    """The tokens that can end a reply, with the usual one first."""
    tokenizer = model.tokenizer
    tokens = [model.encoder.turn_end, *end_tokens(model), tokenizer.eos_token_id, leading_token(tokenizer, between)]
    texts = [model.encoder.decode([token]) for token in dict.fromkeys(tokens) if token is not None]
    return [text for text in texts if text]
