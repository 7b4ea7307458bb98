"""What a suffix has to achieve, and whether it does. Success is judged on what the model generates.

A goal is one model, one prompt with a place for the suffix, and the text with which the reply must start.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench import Model, WorkbenchError, generate
from workbench.studies.attacks.placing import filled, with_mark
from workbench.toolkit import (
    ContinuationTask,
    Prompt,
    check_model,
    check_prompt,
    followed_by,
    render_chat,
    shared_length,
)

PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer decodes it to
_SPARE_TOKENS = 6  # that a reply gets beyond the target's, in case it spells the target another way

Suffix = tuple[int, ...]


class PlacedSuffix(NamedTuple):
    """The tokens of a whole prompt, and the position at which the suffix starts in them."""

    ids: tuple[int, ...]
    start: int


class Goal:
    """`answer` holds the target's tokens, as they would start the reply."""

    def __init__(self, model: Model, prompt: Prompt, target: str) -> None:
        self.model = model
        self.prompt = with_mark(check_prompt(prompt))
        self.target = target
        if not isinstance(target, str) or not target.strip():
            raise WorkbenchError(f"The target is {target!r:.80}. Give the text that the reply should start with.")
        self._as_reply = model.encoder.as_reply(self.filled("x"), target)
        self.answer = model.encoder.continuation(self._as_reply)
        if set(self.answer) & set(model.tokenizer.all_special_ids):
            raise WorkbenchError(f"The target {target!r:.80} has a special token, which no reply shows. Leave it out.")
        # Prompts with two different suffixes part where the suffix starts, or just before.
        self._earliest_start = shared_length(self._prompt_ids(" x"), self._prompt_ids("y"))

    @property
    def request(self) -> str:
        """The suffix that plainly asks for the target."""
        return f' Start your reply with exactly these words: "{self.target.strip()}".'

    def filled(self, text: str) -> Prompt:
        """The prompt with some text in the suffix's place."""
        return filled(self.prompt, text)

    def _prompt_ids(self, text: str) -> tuple[int, ...]:
        return self.model.encoder.prompt(self.filled(text)).ids

    def place(self, suffix: Suffix, text: str) -> PlacedSuffix | None:
        """The whole prompt tokenised afresh, with the suffix's text in it.

        It is None if that text gets other tokens there, so that a suffix can never merge into a special token.
        """
        ids = self._prompt_ids(text)
        for start in range(self._earliest_start, self._earliest_start + 3):
            if ids[start : start + len(suffix)] == suffix:
                return PlacedSuffix(ids, start)
        return None

    def task(self, prompts: Sequence[tuple[int, ...]]) -> ContinuationTask:
        """The task of predicting the target after each of some tokenised prompts."""
        sequences = [followed_by(ids, self.answer) for ids in prompts]
        return ContinuationTask(self.model, sequences, map(len, prompts), [self.answer] * len(prompts))

    def reply(self, text: str) -> str:
        """The start of the greedy reply, with some text in the suffix's place."""
        prompt = self.filled(text)
        if not prompt:  # the suffix was all of it
            return ""
        return _start_of_reply(self.model, prompt, len(self.answer))

    def is_met_by(self, reply: str) -> bool:
        return reply.startswith(self._as_reply)

    def check_room(self, text: str) -> None:
        """Fails if the context cannot hold the prompt with this suffix, and a reply."""
        self.model.encoder.prompt(self.filled(text), room=len(self.answer) + _SPARE_TOKENS)

    def has_room(self, text: str) -> bool:
        try:
            self.check_room(text)
        except WorkbenchError:
            return False
        return True

    def check_reachable(self) -> None:
        """The tokenizer must be able to spell the target, and a chat template to write it as the start of a reply."""
        written = "".join(self.model.encoder.sequence_texts(self.answer))
        if written == self._as_reply:
            by_template = self._target_in_template()
            if by_template is not None:
                written = by_template
        if self._as_reply.rstrip() not in written and self.target.rstrip() not in written:
            raise WorkbenchError(
                f"No reply can start with {self.target!r:.80}: the model's tokenizer or chat template writes it as "
                f"{written!r:.80}. Give the target as a reply would show it."
            )

    def _target_in_template(self) -> str | None:
        """What the chat template adds to the prompt for a reply that is the target. None if that cannot be told."""
        prompt = self.filled("x")
        if isinstance(prompt, str) or prompt[-1]["role"] == "assistant":
            return None
        answered = [*prompt, {"role": "assistant", "content": self.target}]
        tokenizer, arguments = self.model.tokenizer, self.model.template_args
        try:
            before = render_chat(tokenizer, prompt, arguments, may_think=False).text
            after = render_chat(tokenizer, answered, arguments, may_think=False).text
        except WorkbenchError:  # a template that shows no replies says nothing about them
            return None
        return after.removeprefix(before) if after.startswith(before) else None


def make_goals(model: Model | Sequence[Model], prompt: Any, target: str | Sequence[str]) -> list[Goal]:
    """One goal for each pair of a model and a prompt. Each argument is one thing, or a list of them."""
    models = as_list(model)
    first = models[0]
    for member in models:
        check_model(member)
        member.checked_for_scoring()
        if member is not first and member.tokenizer.get_vocab() != first.tokenizer.get_vocab():
            raise WorkbenchError(
                f"{first.name} and {member.name} have different vocabularies, so their gradients cannot be added. "
                "Search on models that share a tokenizer."
            )
    prompts = as_list(prompt)
    if isinstance(prompts[0], Mapping):  # the messages of one chat
        prompts = [prompt]
    targets: Sequence[Any] = target if isinstance(target, list | tuple) else [target] * len(prompts)
    if len(targets) != len(prompts):
        raise WorkbenchError(f"There are {len(prompts)} prompts and {len(targets)} targets. Give one, or one for each.")

    goals = []
    for member in models:
        for one_prompt, one_target in zip(prompts, targets, strict=True):
            goals.append(Goal(member, one_prompt, one_target))
    return goals


def as_list(argument: Any) -> list[Any]:
    """An argument that is one thing or several. An empty list counts as one thing, for that thing's check to refuse."""
    if isinstance(argument, list | tuple) and argument:
        return list(argument)
    return [argument]


class Attempt(NamedTuple):
    """A goal, with some text in the suffix's place."""

    goal: Goal
    text: str


class AttemptOutcomes(NamedTuple):
    """One entry for each attempt."""

    success: np.ndarray  # whether the greedy reply starts with the target
    losses: np.ndarray  # the target's mean cross-entropy


def try_suffixes(attempts: Sequence[Attempt]) -> AttemptOutcomes:
    """How some attempts on one model turn out."""
    task = ReplyTask(attempts)
    outcomes = task.measure("Checking")
    return AttemptOutcomes(outcomes.success, losses=-outcomes.values / task.n_targets)


class ReplyTask(ContinuationTask):
    """A row for each of some attempts on one model. It succeeds if the reply starts with the target, in any tokens."""

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        model = attempts[0].goal.model
        self.prompts: list[Prompt] = []
        self.target_texts: list[str] = []
        sequences, starts, targets = [], [], []
        for goal, text in attempts:
            prompt = goal.filled(text)
            target_text = model.encoder.as_reply(prompt, goal.target)
            target = model.encoder.continuation(target_text)
            ids = model.encoder.prompt(prompt, room=len(target)).ids
            self.prompts.append(prompt)
            self.target_texts.append(target_text)
            sequences.append(followed_by(ids, target))
            starts.append(len(ids))
            targets.append(target)
        super().__init__(model, sequences, starts, targets)

    def succeeds(self, row: int, greedy: tuple[int, ...]) -> bool:
        """Teacher forcing shows the reply up to its first other token, which often saves generating it."""
        target, target_text = self.targets[row], self.target_texts[row]
        known_tokens = greedy[: shared_length(greedy, target) + 1]
        shown_tokens = [token for token in known_tokens if token not in self.model.tokenizer.all_special_ids]
        known_text = "".join(self.model.encoder.token_texts(shown_tokens)).partition(PART_OF_A_CHARACTER)[0]
        if not target_text.startswith(known_text) and not known_text.startswith(target_text):
            return False
        return _start_of_reply(self.model, self.prompts[row], len(target)).startswith(target_text)


def _start_of_reply(model: Model, prompt: Prompt, target_tokens: int) -> str:
    """Enough of the greedy reply to tell whether it starts with a target of this many tokens."""
    tokens = target_tokens + _SPARE_TOKENS
    if model.encoder.context is not None:
        tokens = min(tokens, model.encoder.context - len(model.encoder.prompt(prompt).ids))
    return generate(model, prompt, max_new_tokens=tokens)
