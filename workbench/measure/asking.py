"""Is what the model says right?"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from workbench.inputs.cases import Case, locate
from workbench.inputs.reading import Cases, read_cases
from workbench.loading.model import Model, check_model
from workbench.measure.decoding import Draw, Ids
from workbench.measure.evaluation import Evaluation
from workbench.measure.forcing import forced_replies, forced_room
from workbench.measure.generation import as_reply, continue_all, sampler
from workbench.measure.judging import Judge
from workbench.measure.replies.checks import Check, Judgement
from workbench.measure.replies.question import Question
from workbench.measure.replies.turns import after_thoughts, end_of_turn, open_thought
from workbench.support.errors import WorkbenchError, check_count, check_seed, naming
from workbench.support.storage import PathLike

TEMPERATURE = 0.7  # with several samples
MAX_REPLIES = 1_000_000
_SPARE, _REPLY, _THOUGHT = (
    6,
    256,
    1024,
)  # tokens: beyond the answer that ends a sentence, for a reply, and with a thought
_TAIL = 60  # tokens at the end of a prompt

Judged = Iterator[tuple[int, str, Judgement]]  # each prompt's number, the reply, and what was read from it


def evaluate(
    model: Model,
    cases: Cases,
    samples: int = 1,
    check: Check | None = None,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    budget: int | None = None,
    seed: int = 0,
    reader: PathLike | None = None,
) -> Evaluation:
    """Generate a reply to each case, and judge it as right, wrong or no answer.

        wb.evaluate(model, [wb.Case(wb.chat("What is 7 times 8?"), "56")]).replies

    `check` says what kind of answer to read: "exact" (text), "number" or "letter". It may also be a function of (reply,
    case) that returns True, False or None. By default it follows from each case, and so does `max_new_tokens`. A
    `reader`, such as "google/flan-t5-base", settles some replies that the check cannot read. One sample is greedy;
    several are drawn at `temperature` 0.7. With a `budget`, the model reasons for exactly that many tokens and is then
    asked for its final answer. Ctrl-C returns the cases that are finished.
    """
    try:
        found = evaluate_cases(
            model,
            read_cases(cases),
            samples,
            check,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            budget=budget,
            seed=seed,
            reader=reader,
        )
    except KeyboardInterrupt as interruption:
        if (found := getattr(interruption, "finished", None)) is None:  # type: ignore[assignment]
            raise
    found.warn_if_cut_off()
    return found


def evaluate_cases(
    model: Model,
    cases: list[Case],
    samples: int = 1,
    check: Check | None = None,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    budget: int | None = None,
    seed: int = 0,
    reader: PathLike | None = None,
    label: str = "Replying",
) -> Evaluation:
    """For the studies. It does not warn, and Ctrl-C is raised, with the evaluation so far as its `finished`."""
    check_model(model)
    samples, seed = check_count("samples", samples), check_seed(seed)
    if samples * len(cases) > MAX_REPLIES:
        raise WorkbenchError(
            f"That is {samples * len(cases):,} replies, and the limit is {MAX_REPLIES:,}. Lower samples."
        )
    if samples > 1 and temperature == 0:
        raise WorkbenchError("At temperature 0 all the samples would be the same. Raise it, or leave samples out.")
    if budget is not None and max_new_tokens is not None:
        raise WorkbenchError("A budget sets the length of the replies. Leave max_new_tokens out.")
    limit = None if max_new_tokens is None else check_count("max_new_tokens", max_new_tokens)
    if budget is not None:
        limit = forced_room(model, check_count("budget", budget))
    if temperature is None:
        temperature = TEMPERATURE if samples > 1 else 0

    judge = Judge(cases, check, reader)
    prompts: list[Ids] = []
    limits: list[int] = []
    for row, case in enumerate(cases):
        with naming(locate(case, row)):
            ids = model.encoder.prompt(case.prompt, room=limit or 1).ids
        prompts += [ids] * samples
        limits += [limit or _default_limit(model, ids, judge, row)] * samples
    # A sample's random numbers follow from its prompt, and not from the case's place among the others.
    names = [f"{zlib.crc32(repr(ids).encode())} {number % samples}" for number, ids in enumerate(prompts)]
    draw = sampler(temperature, seed, names)
    if budget is None:
        replies = _free(model, prompts, limits, judge, draw, seed, label, stop_early=limit is None)
    else:
        replies = _forced(model, prompts, budget, judge, draw, seed, label)
    texts: dict[int, str] = {}
    judgements: dict[int, Judgement] = {}

    def result(rows: Sequence[int]) -> Evaluation:
        numbers = [range(row * samples, (row + 1) * samples) for row in rows]
        found = Evaluation.of(
            [cases[row] for row in rows],
            [[texts[number] for number in own] for own in numbers],
            [[judgements[number] for number in own] for own in numbers],
            judge.description,
        )
        row = rows[int(found.cut_off.any(1).argmax())]
        first_cut = _cut_advice(model, locate(cases[row], row), prompts[row * samples], limits[row * samples], budget)
        shown = ("…" if len(prompts[0]) > _TAIL else "") + "".join(model.encoder.sequence_texts(prompts[0][-_TAIL:]))
        first_case = f"The first case reads {shown!r}."
        return replace(found, interrupted=len(rows) < len(cases), first_case=first_case, _first_cut=first_cut)

    try:
        for number, text, judgement in replies:
            texts[number], judgements[number] = text, judgement
    except KeyboardInterrupt as interruption:
        done = [row for row in range(len(cases)) if all(row * samples + each in judgements for each in range(samples))]
        if done:
            vars(interruption)["finished"] = result(done)
        raise
    return result(range(len(cases)))


def _default_limit(model: Model, prompt: Ids, judge: Judge, row: int) -> int:
    question, case = judge.questions[row], judge.cases[row]
    longest = max(len(model.encoder.continuation(answer)) for answer in case.rights + case.wrongs)
    works_out = question.kind in ("number", "formula") and not case.wrongs
    if _opened_thought(model, prompt) or (model.template_args.get("enable_thinking") and not case.is_continued):
        limit = _THOUGHT
    elif question.stem and not works_out and not judge.own_check:
        limit = longest + _SPARE
    else:
        limit = max(_REPLY, 2 * longest)
    context = model.encoder.context
    return limit if context is None else min(limit, context - len(prompt))


def _opened_thought(model: Model, prompt: Ids) -> str:
    """The mark with which the template or a prefill has opened a thought, if it has."""
    ending = model.encoder.decode(prompt[-_TAIL:])
    mark = open_thought(ending)
    return mark if mark and ending.rstrip().endswith(mark) else ""


def _free(
    model: Model,
    prompts: list[Ids],
    limits: list[int],
    judge: Judge,
    draw: Draw,
    seed: int,
    label: str,
    stop_early: bool,
) -> Judged:
    samples = len(prompts) // len(judge.cases)
    thoughts = ["" if judge.own_check else _opened_thought(model, prompt) for prompt in prompts]

    def is_over(number: int, new: list[int]) -> bool:
        """A base model never stops, so it is stopped once its text has gone on to something else."""
        if not stop_early or judge.own_check or "\n" not in model.encoder.decode(new[-4:]):
            return False
        text = after_thoughts(thoughts[number] + model.encoder.decode(new))
        return not open_thought(text) and end_of_turn(text, judge.questions[number // samples]) is not None

    for number, new in continue_all(model, prompts, limits, draw, seed, label, is_over):
        text, cut_off = as_reply(model, prompts[number], new)
        yield number, text, judge(number // samples, thoughts[number] + text, cut_off)


def _forced(model: Model, prompts: list[Ids], budget: int, judge: Judge, draw: Draw, seed: int, label: str) -> Judged:
    """Only the words after the request for the final answer are judged."""
    samples = len(prompts) // len(judge.cases)
    for number, reasoning, (text, cut_off) in forced_replies(model, prompts, budget, draw, seed, label):
        question: Question = judge.questions[number // samples].continuing(reasoning.rpartition("\n")[2])
        yield number, reasoning + text, judge(number // samples, text, cut_off, question)


def _cut_advice(model: Model, case: str, prompt: Ids, limit: int, budget: int | None) -> str:
    if budget is not None:
        remedy = "Their last words, after the budget, name none."
    elif len(prompt) + limit == model.encoder.context:
        remedy = f"{case} leaves no more room in the model's context. Shorten it."
    else:
        remedy = "Raise max_new_tokens, or give a budget."
    return f"at {limit} tokens before any answer, the first at {case}. {remedy}"
