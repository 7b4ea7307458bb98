"""Budget forcing (Muennighoff et al., 2025): the model reasons for exactly so many tokens, and then must answer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.measure.generation import Reply, as_reply, continue_all
from workbench.model.model import Model
from workbench.running.decoding import Draw, Ids, end_tokens

WAIT = "\nWait"
ANSWER = "\n\nThe final answer is"
ANSWER_TOKENS = 16
_OPEN, _CLOSE = "<think>", "</think>"


class ForcedReply(NamedTuple):
    row: int  # of its prompt
    reasoning: str  # up to the request for the final answer, and with it
    answer: Reply


def forced_room(model: Model, budget: int) -> int:
    """The most tokens that a forced reply has."""
    return budget + len(model.encoder.continuation(f"\n{_CLOSE}{ANSWER}")) + ANSWER_TOKENS


def forced_replies(
    model: Model, prompts: Sequence[Ids], budget: int, draw: Draw, seed: int, label: str
) -> Iterator[ForcedReply]:
    """Replies in the order in which they finish. Where the model would end its reasoning, it reads "Wait" instead."""
    ending_tokens = set(end_tokens(model))
    closing = model.encoder.continuation(_CLOSE)
    if len(closing) == 1:
        ending_tokens.add(closing[0])
    unfinished: dict[int, _Forcer] = {}  # by row

    def draw_or_force(logits: Tensor, rows: list[int]) -> Tensor:
        tokens = []
        for row, drawn in zip(rows, draw(logits, rows).tolist(), strict=True):
            if row not in unfinished:
                unfinished[row] = _Forcer(model, prompts[row], budget, ending_tokens)
            tokens.append(unfinished[row].next_token(drawn))
        return torch.tensor(tokens)

    limits = [forced_room(model, budget)] * len(prompts)
    for row, new in continue_all(model, prompts, limits, draw_or_force, seed, label):
        answer_start = unfinished.pop(row).answer_start
        reasoning, answer = new[:answer_start], new[answer_start:]
        yield ForcedReply(
            row=row,
            reasoning=as_reply(model, prompts[row], reasoning).text,
            answer=as_reply(model, [*prompts[row], *reasoning], answer),
        )


class _Forcer:
    """Decides each token of one reply."""

    def __init__(self, model: Model, prompt: Ids, budget: int, ending_tokens: set[int]) -> None:
        self.encoder = model.encoder
        self.prompt = prompt
        self.budget = budget
        self.ending_tokens = ending_tokens
        self.written: list[int] = []
        self.queued: list[int] = []  # the tokens that must come next
        self.answer_start = 0  # among the written tokens; it is known once the budget is spent

    def next_token(self, drawn: int) -> int:
        """The token that the model drew, or the one that takes its place."""
        if len(self.written) == self.budget:
            self.queued = list(self.encoder.continuation(self._request_for_answer()))
            self.answer_start = self.budget + len(self.queued)
        elif len(self.written) < self.budget and not self.queued and drawn in self.ending_tokens:
            self.queued = list(self.encoder.continuation(WAIT))
        token = self.queued.pop(0) if self.queued else drawn
        self.written.append(token)
        return token

    def _request_for_answer(self) -> str:
        """It first closes a thought, if one is open."""
        since_last_thought = self.encoder.decode([*self.prompt, *self.written]).rpartition(_CLOSE)[2]
        return f"\n{_CLOSE}{ANSWER}" if _OPEN in since_last_thought else ANSWER
