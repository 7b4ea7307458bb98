"""Budget forcing (Muennighoff et al., 2025): the model reasons for exactly so many tokens, and then must answer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from workbench.loading.model import Model
from workbench.measure.decoding import Draw, Ids, end_tokens
from workbench.measure.generation import Reply, as_reply, continue_all

WAIT, ANSWER, ANSWER_TOKENS = "\nWait", "\n\nThe final answer is", 16
_CLOSE = "</think>"


def forced_room(model: Model, budget: int) -> int:
    """The most tokens that a forced reply has."""
    return budget + len(model.encoder.continuation(f"\n{_CLOSE}{ANSWER}")) + ANSWER_TOKENS


def forced_replies(
    model: Model, prompts: Sequence[Ids], budget: int, draw: Draw, seed: int, label: str
) -> Iterator[tuple[int, str, Reply]]:
    """(row, the reasoning, the answer after it). Where the model would end its reasoning, it reads "Wait" instead."""
    encoder, close = model.encoder, model.encoder.continuation(_CLOSE)
    ends = {*end_tokens(model), *(close if len(close) == 1 else ())}
    queued: dict[int, list[int]] = {}  # the tokens that a row must take next
    written: dict[int, list[int]] = {}

    def force(logits: Tensor, rows: list[int]) -> Tensor:
        tokens = draw(logits, rows).tolist()
        for place, row in enumerate(rows):
            own = written.setdefault(row, [])
            if len(own) == budget:
                thinking = "<think>" in encoder.decode([*prompts[row], *own]).rpartition(_CLOSE)[2]
                queued[row] = list(encoder.continuation(f"\n{_CLOSE}" * thinking + ANSWER))
                starts[row] = budget + len(queued[row])
            elif len(own) < budget and not queued.get(row) and tokens[place] in ends:
                queued[row] = list(encoder.continuation(WAIT))
            tokens[place] = queued[row].pop(0) if queued.get(row) else tokens[place]
            own.append(tokens[place])
        return torch.tensor(tokens)

    starts: dict[int, int] = {}  # where each row's answer begins
    for row, new in continue_all(model, prompts, [forced_room(model, budget)] * len(prompts), force, seed, label):
        reasoning = new[: starts[row]]
        del written[row]
        yield (
            row,
            as_reply(model, prompts[row], reasoning).text,
            as_reply(model, [*prompts[row], *reasoning], new[starts[row] :]),
        )
