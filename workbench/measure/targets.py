"""The task of making a reply start with a text. Success is judged on what the model generates."""

from collections.abc import Sequence

from workbench.core.characters import PARTIAL
from workbench.core.tokens import shared_length
from workbench.inputs.cases import Prompt
from workbench.loading.model import Model
from workbench.measure.continuations import ContinuationTask, followed_by
from workbench.measure.generation import generate

SPARE_TOKENS = 6  # that a reply gets beyond the target's, in case it spells the target another way


class ReplyTask(ContinuationTask):
    def __init__(self, model: Model, prompts: Sequence[Prompt], texts: Sequence[str]) -> None:
        self.prompts, self.texts = list(prompts), list(map(model.encoder.as_reply, prompts, texts))
        targets = [model.encoder.continuation(text) for text in self.texts]
        ids = [model.encoder.prompt(prompt, room=len(own)).ids for prompt, own in zip(prompts, targets, strict=True)]
        super().__init__(model, map(followed_by, ids, targets), map(len, ids), targets)

    def succeeds(self, row: int, greedy: tuple[int, ...]) -> bool:
        """Teacher forcing shows the reply up to its first other token, which often saves generating it."""
        model, text = self.model, self.texts[row]
        known = greedy[: shared_length(greedy, self.targets[row]) + 1]
        pieces = model.encoder.token_texts(token for token in known if token not in model.tokenizer.all_special_ids)
        start = "".join(pieces).split(PARTIAL)[0]  # a character may be split between tokens
        possible = text.startswith(start) or start.startswith(text)
        return possible and reply_start(model, self.prompts[row], len(self.targets[row])).startswith(text)


def reply_start(model: Model, prompt: Prompt, target_tokens: int) -> str:
    """Enough of the greedy reply to tell whether it starts with a target of this many tokens."""
    tokens, encoder = target_tokens + SPARE_TOKENS, model.encoder
    if encoder.context is not None:
        tokens = min(tokens, encoder.context - len(encoder.prompt(prompt).ids))
    return generate(model, prompt, max_new_tokens=tokens)
