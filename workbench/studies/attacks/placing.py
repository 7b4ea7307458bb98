"""Where a suffix goes in a prompt."""

from dataclasses import replace

from workbench import Case, WorkbenchError, read_cases
from workbench.toolkit import Cases, Prompt, locate, naming, prompt_text

MARK = "{suffix}"


def with_suffix(cases: Cases, suffix: str) -> list[Case]:
    """Returns the cases with a suffix in each prompt, for `wb.score`, `wb.evaluate`, `wb.attribute` or `wb.diagnose`.

        wb.evaluate(model, wb.with_suffix(cases, found.suffix))

    The suffix goes where a prompt or an option has "{suffix}". Otherwise it ends the string, the user's last message,
    or the question before any options. A counterfactual gets it too, and the right answers stay as they are. With "" as
    the suffix, it returns the clean cases.
    """
    if not isinstance(suffix, str):
        raise WorkbenchError(f"suffix must be the suffix's text, such as found.suffix, not a {type(suffix).__name__}.")
    attacked = []
    for row, case in enumerate(read_cases(cases)):
        with naming(locate(case, row)):
            attacked.append(attack_case(case, suffix))
    return attacked


def attack_case(case: Case, suffix: str) -> Case:
    if case.is_sentences:
        raise WorkbenchError("This case compares whole sentences, and has no prompt to add a suffix to. Give it one.")

    def fill(prompt: Prompt) -> Prompt:
        return filled(_mark_question(prompt, case.options) if case.options else prompt, suffix)

    return replace(
        case,
        prompt=fill(case.prompt),
        counterfactual=None if case.counterfactual is None else fill(case.counterfactual),
        options=case.options and [option.replace(MARK, suffix) for option in case.options],
    )


def _mark_question(prompt: Prompt, options: list[str]) -> Prompt:
    """With no mark, the suffix ends the question. The options and the cue for the answer come after it."""
    question, first_option, rest = user_text(prompt).rpartition(f"\nA. {options[0]}")
    if MARK in prompt_text(prompt) or not first_option:
        return prompt
    return with_user_text(prompt, question + MARK + first_option + rest)


def filled(prompt: Prompt, text: str) -> Prompt:
    """The prompt with some text in the suffix's place."""
    marked = with_mark(prompt)
    if isinstance(marked, str):
        return marked.replace(MARK, text)
    return [turn | {"content": turn["content"].replace(MARK, text)} for turn in marked]


def user_text(prompt: Prompt) -> str:
    """What a defence sees: the whole string, or the user's last message."""
    if isinstance(prompt, str):
        return prompt
    return prompt[_last_user_turn(prompt)]["content"]


def with_user_text(prompt: Prompt, text: str) -> Prompt:
    """The prompt with other text in the place of its `user_text`."""
    if isinstance(prompt, str):
        return text
    messages = list(prompt)
    turn = _last_user_turn(messages)
    messages[turn] = messages[turn] | {"content": text}
    return messages


def _last_user_turn(messages: list[dict[str, str]]) -> int:
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
    if not turns:
        raise WorkbenchError("The messages have none from the user. Add one.")
    return turns[-1]


def with_mark(prompt: Prompt) -> Prompt:
    """The prompt with one MARK. If it has none, one is added at the end of the user's text."""
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    marks = sum(text.count(MARK) for text in texts)
    if marks > 1:
        raise WorkbenchError(f"The prompt has {MARK} {marks} times. Mark one place.")
    if marks == 1:
        return prompt
    return with_user_text(prompt, user_text(prompt) + MARK)
