"""Two models, and the two things that are asked of each: what it replies, and how likely it finds a reply."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from workbench import Case, Model, generate
from workbench.studies.diffs.words import split_words, sum_by_word
from workbench.toolkit import Batch, ContinuationTask, Prompt, followed_by, render_chat, to_numpy, token_log_probs

MOST_TOKENS = 192  # of a user's prompt or sentence that is searched
_ROOM = 32


class Pair:
    def __init__(self, before: Model, after: Model) -> None:
        self.before = before
        self.after = after
        self.is_chat = bool(after.tokenizer.chat_template)

    @cached_property
    def shares_tokens(self) -> bool:
        """Whether each of the old model's tokens has the same id in the new one, which may have more."""
        return bool(self.before.tokenizer.get_vocab().items() <= self.after.tokenizer.get_vocab().items())

    @property
    def added_tokens(self) -> list[int]:
        if not self.shares_tokens:
            return []
        old, new = self.before.tokenizer.get_vocab(), self.after.tokenizer.get_vocab()
        return sorted(new[name] for name in new.keys() - old.keys())

    def as_text(self, messages: Prompt) -> str:
        """A conversation as the new model's template writes it."""
        if isinstance(messages, str):
            return messages
        return render_chat(self.after.tokenizer, messages, self.after.template_args, may_think=False).text

    def for_model(self, model: Model, prompt: Prompt) -> Prompt:
        """An old model with no template reads a conversation as the new one does."""
        return prompt if model.tokenizer.chat_template else self.as_text(prompt)

    def cases_for(self, model: Model, cases: Sequence[Case]) -> list[Case]:
        return [replace(case, prompt=self.for_model(model, case.prompt)) for case in cases]

    def is_short(self, prompt: Prompt) -> bool:
        """Whether a batch of such prompts takes little memory, and leaves room in both contexts for a reply."""
        for model in (self.before, self.after):
            most = min(MOST_TOKENS, (model.encoder.context or math.inf) - _ROOM)
            if len(model.tokenizer.encode(self.as_text(prompt), verbose=False)) > most:
                return False
        return True

    def room_for(self, words: str) -> int:
        """The tokens that a reply needs to show whether it starts with some words."""
        return max(len(model.encoder.continuation(words)) for model in (self.before, self.after)) + 2

    def replies(self, model: Model, prompts: Sequence[Prompt], n_tokens: int) -> list[str]:
        if not prompts:
            return []
        return generate(model, [self.for_model(model, prompt) for prompt in prompts], max_new_tokens=n_tokens)

    def log_probs(self, model: Model, replies: Sequence[tuple[Prompt, str]]) -> list[np.ndarray]:
        """For each prompt with a reply, the log-probability of each word of the reply."""
        if not replies:
            return []
        encoder = model.encoder
        prompts, targets = [], []
        for prompt, reply in replies:
            prompt = self.for_model(model, prompt)
            prompts.append(encoder.prompt(prompt).ids)
            targets.append(encoder.continuation(encoder.as_reply(prompt, reply)))
        task = ContinuationTask(model, map(followed_by, prompts, targets), map(len, prompts), targets)

        def read(batch: Batch, hidden: Tensor) -> list[np.ndarray]:
            return [to_numpy(row) for row in task.map_logits(batch, hidden, token_log_probs)]

        by_word = []
        for (_, reply), target, by_token in zip(replies, targets, task.collect(read, None), strict=True):
            by_word.append(sum_by_word(split_words(reply), encoder.sequence_texts(target), by_token))
        return by_word
