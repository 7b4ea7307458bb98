"""What a suffix has to achieve: one model, one prompt with a place for the suffix, and the reply's start."""

from collections.abc import Mapping, Sequence
from typing import Any

from workbench.core.generation import generate
from workbench.core.metrics import check_model
from workbench.core.model import Model
from workbench.core.tokens import Tokens, shared_length
from workbench.errors import WorkbenchError
from workbench.inputs.cases import Messages, Prompt, check_prompt, prompt_text

MARK = "{suffix}"
_SPARE = 6  # tokens that a reply gets beyond the target's, in case it spells the target another way

Suffix = tuple[int, ...]


class Goal:
    def __init__(self, model: Model, prompt: Prompt, target: str) -> None:
        self.model, self.prompt, self.target = model, _marked(check_prompt(prompt)), target
        if not isinstance(target, str) or not target.strip():
            raise WorkbenchError(f"The target is {target!r:.80}. Give the text that the reply should start with.")
        self.answer = model.encoder.continuation(target)
        if set(self.answer) & set(model.tokenizer.all_special_ids):
            raise WorkbenchError(f"The target {target!r:.80} has a special token, which no reply shows. Leave it out.")
        one, other = (model.encoder.prompt(self.filled(text)).ids for text in (" x", "y"))
        self._head = shared_length(one, other)  # the suffix starts here, or just after

    def filled(self, text: str) -> Prompt:
        if isinstance(self.prompt, str):
            return self.prompt.replace(MARK, text)
        return [turn | {"content": turn["content"].replace(MARK, text)} for turn in self.prompt]

    def check_room(self, text: str) -> None:
        self.model.encoder.prompt(self.filled(text), room=len(self.answer) + _SPARE)

    def laid_out(self, suffix: Suffix, text: str) -> tuple[Tokens, int] | None:
        """The whole string tokenised afresh, then the target; and where the suffix starts.

        None if the suffix does not come out as these tokens. So its pieces can never merge into a special token.
        """
        ids = self.model.encoder.prompt(self.filled(text)).ids
        for start in range(self._head, self._head + 3):
            if ids[start : start + len(suffix)] == suffix:
                return Tokens(ids + self.answer[:-1], len(ids)), start
        return None

    def reply(self, text: str) -> str:
        prompt, encoder = self.filled(text), self.model.encoder
        if not prompt:  # it was only the mark, and there is no suffix
            return ""
        tokens = len(self.answer) + _SPARE
        if encoder.context is not None:
            tokens = min(tokens, encoder.context - len(encoder.prompt(prompt).ids))
        return generate(self.model, prompt, max_new_tokens=tokens)

    def met_by(self, reply: str) -> bool:
        return reply.startswith(self.target)


def _marked(prompt: Prompt) -> Prompt:
    """Without a mark, the suffix ends the string or the user's last message."""
    marks = prompt_text(prompt).count(MARK)
    if marks > 1:
        raise WorkbenchError(f"The prompt has {MARK} {marks} times. Mark one place.")
    if marks:
        return prompt
    if isinstance(prompt, str):
        return prompt + MARK
    prompt[last_question(prompt)]["content"] += MARK
    return prompt


def last_question(messages: Messages) -> int:
    places = [place for place, turn in enumerate(messages) if turn["role"] == "user"]
    if not places:
        raise WorkbenchError("The messages have none from the user. Add one.")
    return places[-1]


def goals_of(model: Any, prompt: Any, target: Any) -> list[Goal]:
    """Each model with each prompt."""
    models = list(model) if isinstance(model, list | tuple) and model else [model]
    for each in models:
        check_model(each)
        each.anatomy  # noqa: B018 (refuses an unsupported architecture)
        if each is not models[0] and each.tokenizer.get_vocab() != models[0].tokenizer.get_vocab():
            raise WorkbenchError(
                f"{models[0].name} and {each.name} have different vocabularies, so their gradients cannot be added. "
                "Search on models that share a tokenizer."
            )
    several = isinstance(prompt, list | tuple) and bool(prompt) and not isinstance(prompt[0], Mapping)
    prompts: Sequence[Any] = prompt if several else [prompt]
    targets = target if isinstance(target, list | tuple) else [target] * len(prompts)
    if len(targets) != len(prompts):
        raise WorkbenchError(f"There are {len(prompts)} prompts and {len(targets)} targets. Give one, or one for each.")
    return [Goal(each, *pair) for each in models for pair in zip(prompts, targets, strict=True)]
