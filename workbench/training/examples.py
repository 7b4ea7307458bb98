"""Training examples as a task: predict every token of a text, or the replies of a conversation."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from workbench.core.packing import Batch
from workbench.core.templates import between_turns, leading_token
from workbench.core.tokens import Tokens
from workbench.inputs.conversations import Conversation
from workbench.inputs.examples import Completion, Example, teaches
from workbench.inputs.spacing import spaced
from workbench.loading.model import Model
from workbench.measure.continuations import ContinuationTask
from workbench.measure.decoding import end_tokens
from workbench.support.errors import WorkbenchError, naming
from workbench.training.masks import render_replies

# How a model that has no chat template reads an instruction.
INSTRUCTIONS = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ '### Instruction:\n' + m.content + '\n\n### Response:\n' }}"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}{{ m.content + '\n\n' }}{% endif %}{% endfor %}"
)


class ExampleTask(ContinuationTask):
    """The examples at some `rows`, tokenised. Build one for each batch, so that no more are held as tokens."""

    def __init__(self, model: Model, examples: Sequence[Example], rows: Iterable[int]) -> None:
        encoded = []
        for row in rows:
            with naming(f"Example {row + 1}"):
                encoded.append((row, *_encode(model, examples[row])))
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


def check_examples(model: Model, examples: Sequence[Example]) -> None:
    """Raises the error of the first example that the model cannot take."""
    for row, example in enumerate(examples):
        if teaches(example):
            ExampleTask(model, examples, [row])


def _encode(model: Model, example: Example) -> tuple[tuple[int, ...], list[int]]:
    """Its tokens, and the places of those to learn."""
    encoder = model.encoder
    if isinstance(example, str):
        ids = encoder.bos_ids + tuple(encoder.text(example))
        places = list(range(1, len(ids)))
    else:
        has_template = isinstance(example, Conversation) and encoder.tokenizer.chat_template
        start = () if has_template else encoder.bos_ids  # a template writes its own
        text, spans = render_example(model, example)
        ids, offsets = encoder.with_offsets(text)
        learned = [any(first < end and last > begin for begin, end in spans) for first, last in offsets]
        ids, places = (
            start + ids,
            [place for place, is_learned in enumerate(learned, len(start)) if is_learned and place],
        )
    if not places:
        raise WorkbenchError("It has only one token, so there is nothing to predict. Remove it, or lengthen it.")
    if encoder.context is not None and places[-1] >= encoder.context:
        raise WorkbenchError(
            f"It has {len(ids):,} tokens, but the model's context holds {encoder.context:,}. Split it."
        )
    return ids, places


def render_example(model: Model, example: Completion | Conversation) -> tuple[str, list[tuple[int, int]]]:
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
    ends = [model.encoder.turn_end, *end_tokens(model), tokenizer.eos_token_id, leading_token(tokenizer, between)]
    stops = [model.encoder.decode([token]) for token in dict.fromkeys(ends) if token is not None]
    return render_replies(tokenizer, example, arguments, list(filter(None, stops)), between)
