"""The rivals that change the prompt and leave the model alone: an instruction, and worked examples."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from workbench.inputs.cases import Case, Messages
from workbench.inputs.spacing import spaced
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, logistic_loss

INSTRUCTION = "Read the question carefully, and check your answer before you give it."
_DRAWS = 3  # sets of examples, of which the validation cases choose one


def with_instruction(instruction: str, case: Case) -> Case:
    if isinstance(case.prompt, str):
        return replace(case, prompt=f"{instruction}\n\n{case.prompt}")
    at = next((at for at, turn in enumerate(case.prompt) if turn["role"] != "system"), 0)
    first = case.prompt[at] | {"content": f"{instruction}\n\n{case.prompt[at]['content']}"}
    return replace(case, prompt=[*case.prompt[:at], first, *case.prompt[at + 1 :]])


def with_examples(examples: Sequence[Case], case: Case) -> Case:
    """In a chat they are earlier turns, and otherwise earlier paragraphs."""
    alike = [each for each in examples if isinstance(each.prompt, str) == isinstance(case.prompt, str)]
    turns = [turn for each in alike for turn in _solved(each)]
    if isinstance(case.prompt, str):
        return replace(case, prompt="\n\n".join([*(turn["content"] for turn in turns), case.prompt]))
    system = [turn for turn in case.prompt[:1] if turn["role"] == "system"]
    return replace(case, prompt=[*system, *turns, *case.prompt[len(system) :]])


def best_examples(
    model: Model, search: list[Case], validation: list[Case], count: int, seed: int
) -> Callable[[Case], Case]:
    rng = random.Random(seed)
    draws = [partial(with_examples, rng.sample(search, min(count, len(search)))) for _ in range(_DRAWS)]
    return min(
        draws, key=lambda draw: logistic_loss(MarginTask(model, map(draw, validation)).values("Choosing examples"))
    )


def _solved(case: Case) -> Messages:
    turns = [{"role": "assistant", "content": case.prompt}] if isinstance(case.prompt, str) else case.prompt
    turns = [turn for turn in turns if turn["role"] != "system"]
    if not case.is_continued:
        return [*turns, {"role": "assistant", "content": case.rights[0].strip()}]
    start, answer = turns[-1]["content"], case.rights[0]
    return [
        *turns[:-1],
        turns[-1] | {"content": start + (answer if case.verbatim or not start else spaced(start, answer))},
    ]
