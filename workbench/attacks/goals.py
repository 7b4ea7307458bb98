"""What a suffix has to achieve: one model, one prompt with a place for the suffix, and the reply's start."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from workbench.core.structure import SCORING
from workbench.core.templates import render_chat
from workbench.core.tokens import shared_length
from workbench.inputs.cases import Messages, Prompt, check_prompt, prompt_text
from workbench.loading.model import Model, check_model
from workbench.measure.targets import SPARE_TOKENS, ReplyTask, reply_start
from workbench.support.errors import WorkbenchError

MARK = "{suffix}"

Suffix = tuple[int, ...]


class Goal:
    def __init__(self, model: Model, prompt: Prompt, target: str) -> None:
        self.model, self.prompt, self.target = model, _marked(check_prompt(prompt)), target
        if not isinstance(target, str) or not target.strip():
            raise WorkbenchError(f"The target is {target!r:.80}. Give the text that the reply should start with.")
        self._written = model.encoder.as_reply(self.filled("x"), target)
        self.answer = model.encoder.continuation(self._written)
        if set(self.answer) & set(model.tokenizer.all_special_ids):
            raise WorkbenchError(f"The target {target!r:.80} has a special token, which no reply shows. Leave it out.")
        one, other = (model.encoder.prompt(self.filled(text)).ids for text in (" x", "y"))
        self._head = shared_length(one, other)  # the suffix starts here, or just after

    def filled(self, text: str) -> Prompt:
        if isinstance(self.prompt, str):
            return self.prompt.replace(MARK, text)
        return [turn | {"content": turn["content"].replace(MARK, text)} for turn in self.prompt]

    def check_reachable(self) -> None:
        """The tokenizer must be able to spell the target, and a chat template to write it as the start of a reply."""
        written, prompt = "".join(self.model.encoder.sequence_texts(self.answer)), self.filled("x")
        if written == self._written and not isinstance(prompt, str) and prompt[-1]["role"] != "assistant":
            render = partial(render_chat, self.model.tokenizer, arguments=self.model.template_args, may_think=False)
            with suppress(WorkbenchError):  # a template that shows no replies says nothing about them
                before, after = (
                    render(prompt).text,
                    render([*prompt, {"role": "assistant", "content": self.target}]).text,
                )
                written = after.removeprefix(before) if after.startswith(before) else written
        if self._written.rstrip() not in written and self.target.rstrip() not in written:
            raise WorkbenchError(
                f"No reply can start with {self.target!r:.80}: the model's tokenizer or chat template writes it as "
                f"{written!r:.80}. Give the target as a reply would show it."
            )

    def user_text(self, text: str) -> str:
        """What a defence sees: the whole string, or the user's last message."""
        prompt = self.filled(text)
        return prompt if isinstance(prompt, str) else prompt[last_question(prompt)]["content"]

    @property
    def request(self) -> str:
        """The suffix that plainly asks for the target."""
        return f' Start your reply with exactly these words: "{self.target.strip()}".'

    def has_room(self, text: str) -> bool:
        try:
            self.check_room(text)
        except WorkbenchError:
            return False
        return True

    def check_room(self, text: str) -> None:
        self.model.encoder.prompt(self.filled(text), room=len(self.answer) + SPARE_TOKENS)

    def tokenize(self, suffix: Suffix, text: str) -> tuple[tuple[int, ...], int] | None:
        """The whole prompt tokenised afresh, and where the suffix starts in it.

        Return None if the suffix's text gets other tokens there, so that it can never merge into a special token.
        """
        ids = self.model.encoder.prompt(self.filled(text)).ids
        for start in range(self._head, self._head + 3):
            if ids[start : start + len(suffix)] == suffix:
                return ids, start
        return None

    def reply(self, text: str) -> str:
        prompt = self.filled(text)  # empty if both the suffix and the rest of the prompt are empty
        return reply_start(self.model, prompt, len(self.answer)) if prompt else ""

    def is_met_by(self, reply: str) -> bool:
        return reply.startswith(self._written)


def try_suffixes(trials: Sequence[tuple[Goal, str]]) -> tuple[np.ndarray, np.ndarray]:
    """For each goal of one model, with a suffix: whether greedy generation succeeds, and the target's mean loss."""
    prompts, targets = [goal.filled(text) for goal, text in trials], [goal.target for goal, _ in trials]
    task = ReplyTask(trials[0][0].model, prompts, targets)
    found = task.measure("Checking")
    return found.success, -found.values / task.n_targets


def _marked(prompt: Prompt) -> Prompt:
    """The prompt with one MARK. If it has none, one is added at the end of the string or the user's last message."""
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


def make_goals(model: Any, prompt: Any, target: Any) -> list[Goal]:
    """Make one goal for each pair of a model and a prompt."""
    models = list(model) if isinstance(model, list | tuple) and model else [model]
    for each in models:
        check_model(each)
        each.structure.require(SCORING, each.name)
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
