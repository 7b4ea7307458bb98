"""The rivals that change the prompt and leave the model alone: an instruction, and worked examples."""

import random
from collections.abc import Sequence
from dataclasses import replace

from workbench import Case, Model
from workbench.studies.repair.evidence import logistic_loss
from workbench.toolkit import MarginTask, spaced

INSTRUCTION = "Read the question carefully, and check your answer before you give it."
_DRAWS = 3  # sets of examples, of which the validation cases choose one


def with_instruction(instruction: str, case: Case) -> Case:
    """It goes before the prompt, or in a chat before the first turn that is not the system's."""
    if isinstance(case.prompt, str):
        return replace(case, prompt=f"{instruction}\n\n{case.prompt}")
    turns = list(case.prompt)
    first = next((place for place, turn in enumerate(turns) if turn["role"] != "system"), 0)
    turns[first] = turns[first] | {"content": f"{instruction}\n\n{turns[first]['content']}"}
    return replace(case, prompt=turns)


def with_examples(examples: Sequence[Case], case: Case) -> Case:
    """In a chat they are earlier turns, and otherwise earlier paragraphs. Examples of the other form are left out."""
    solved = []
    for example in examples:
        if isinstance(example.prompt, str) == isinstance(case.prompt, str):
            solved += _solved_turns(example)
    if isinstance(case.prompt, str):
        paragraphs = [turn["content"] for turn in solved]
        return replace(case, prompt="\n\n".join([*paragraphs, case.prompt]))
    start = 1 if case.prompt[0]["role"] == "system" else 0
    return replace(case, prompt=[*case.prompt[:start], *solved, *case.prompt[start:]])


def choose_examples(model: Model, search: list[Case], validation: list[Case], count: int, seed: int) -> list[Case]:
    """Of a few draws of search cases, the one that helps the validation cases most."""
    rng = random.Random(seed)
    draws = [rng.sample(search, min(count, len(search))) for _ in range(_DRAWS)]

    def validation_loss(examples: list[Case]) -> float:
        task = MarginTask(model, [with_examples(examples, case) for case in validation])
        return logistic_loss(task.values("Choosing examples"))

    return min(draws, key=validation_loss)


def _solved_turns(case: Case) -> list[dict[str, str]]:
    """The case with its right answer, as turns of a chat. A plain prompt makes one turn."""
    if isinstance(case.prompt, str):
        turns = [{"role": "assistant", "content": case.prompt}]
    else:
        turns = [turn for turn in case.prompt if turn["role"] != "system"]
    answer = case.rights[0]
    if not case.is_continued:
        return [*turns, {"role": "assistant", "content": answer.strip()}]
    start = turns[-1]["content"]
    if start and not case.verbatim:
        answer = spaced(start, answer)
    return [*turns[:-1], turns[-1] | {"content": start + answer}]
