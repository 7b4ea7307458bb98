"""`wb.evaluate`: is what the model says right?"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from workbench.cases.case import Case, locate
from workbench.cases.reading import Cases, read_cases
from workbench.measure.evaluation import Evaluation
from workbench.measure.forcing import forced_replies, forced_room
from workbench.measure.generation import as_reply, continue_all, sampler
from workbench.measure.judging import Judge
from workbench.measure.replies.checks import Check, Judgement
from workbench.measure.replies.turns import after_thoughts, end_of_turn, open_thought
from workbench.model.model import Model, check_model
from workbench.running.decoding import Ids
from workbench.support.errors import WorkbenchError, check_count, check_seed, naming
from workbench.support.storage import PathLike

TEMPERATURE = 0.7  # with several samples
MAX_REPLIES = 1_000_000
_SPARE_TOKENS = 6  # beyond an answer that ends the prompt's sentence
_REPLY_TOKENS = 256
_THOUGHT_TOKENS = 1024  # for a reply that starts with a thought
_PROMPT_END = 60  # how many of a prompt's last tokens are shown, and searched for the start of a thought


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
    """Generate a reply to each case, and return an `Evaluation` that judges it as right, wrong or no answer.

        wb.evaluate(model, [wb.Case(wb.chat("What is 7 times 8?"), "56")]).replies

    `check` says what kind of answer to read: "exact" (text), "number" or "letter". It may also be a function of (reply,
    case) that returns True, False or None. By default it follows from each case, and so does `max_new_tokens`. A
    `reader`, such as "google/flan-t5-base", settles some replies that the check cannot read. One sample is greedy;
    several are drawn at `temperature` 0.7. With a `budget`, the model reasons for exactly that many tokens and is then
    asked for its final answer. Ctrl-C returns the cases that are finished.

    "yes" and "no" equal "true" and "false". Numbers in words must be English or Chinese.
    """
    options = _Options(
        samples=samples,
        check=check,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        budget=budget,
        seed=seed,
        reader=reader,
    )
    asker = _Asker(model, read_cases(cases), options)
    try:
        asker.ask("Replying")
    except KeyboardInterrupt:
        if not asker.finished_rows():
            raise
    evaluation = asker.evaluation()
    evaluation.warn_if_cut_off()
    return evaluation


def evaluate_cases(model: Model, cases: list[Case], *, label: str = "Replying", **options: Any) -> Evaluation:
    """`evaluate`, with its options, for the studies. It does not warn, and it raises Ctrl-C."""
    asker = _Asker(model, cases, _Options(**options))
    asker.ask(label)
    return asker.evaluation()


@dataclass(frozen=True)
class _Options:
    """Those of `evaluate`, as the user gave them."""

    samples: int = 1
    check: Check | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    budget: int | None = None
    seed: int = 0
    reader: PathLike | None = None


class _Request(NamedTuple):
    """One reply to make."""

    row: int  # of its case
    sample: int
    prompt: Ids
    limit: int  # on its tokens


class _Asker:
    """Makes and judges the replies. It keeps each as it comes, so that an interrupted run has a result too."""

    def __init__(self, model: Model, cases: list[Case], options: _Options) -> None:
        check_model(model)
        self.model = model
        self.cases = cases
        self.samples = check_count("samples", options.samples)
        self.seed = check_seed(options.seed)
        self.budget = options.budget
        _check_together(options, self.samples * len(cases))
        self.fixed_limit = _fixed_limit(model, options)
        self.judge = Judge(cases, options.check, options.reader)
        self.requests = list(self._make_requests())

        temperature = options.temperature
        if temperature is None:
            temperature = TEMPERATURE if self.samples > 1 else 0
        # A sample's random numbers follow from its prompt, and not from the case's place among the others.
        names = [f"{zlib.crc32(repr(request.prompt).encode())} {request.sample}" for request in self.requests]
        self.draw = sampler(temperature, self.seed, names)

        # Both by the request's number.
        self.texts: dict[int, str] = {}
        self.judgements: dict[int, Judgement] = {}

    def _make_requests(self) -> Iterator[_Request]:
        for row, case in enumerate(self.cases):
            with naming(locate(case, row)):
                prompt = self.model.encoder.prompt(case.prompt, room=self.fixed_limit or 1).ids
            limit = self.fixed_limit or self._default_limit(row, prompt)
            for sample in range(self.samples):
                yield _Request(row, sample, prompt, limit)

    def _default_limit(self, row: int, prompt: Ids) -> int:
        """Enough tokens for the kind of reply that a case calls for, as far as the context has room."""
        model, case, question = self.model, self.cases[row], self.judge.questions[row]
        longest_answer = max(len(model.encoder.continuation(answer)) for answer in case.rights + case.wrongs)
        may_think = model.template_args.get("enable_thinking") and not case.is_continued
        needs_working_out = question.kind in ("number", "formula") and not case.wrongs
        if _opened_thought(model, prompt) or may_think:
            limit = _THOUGHT_TOKENS
        elif question.stem and not needs_working_out and not self.judge.own_check:
            limit = longest_answer + _SPARE_TOKENS
        else:
            limit = max(_REPLY_TOKENS, 2 * longest_answer)
        context = model.encoder.context
        return limit if context is None else min(limit, context - len(prompt))

    def ask(self, label: str) -> None:
        """Makes all the replies. `label` names the progress bar."""
        if self.budget is None:
            self._ask_freely(label)
        else:
            self._ask_with_budget(self.budget, label)

    def _ask_freely(self, label: str) -> None:
        model, judge = self.model, self.judge
        prompts = [request.prompt for request in self.requests]
        limits = [request.limit for request in self.requests]
        # The rules read a reply together with the mark of a thought that its prompt has opened.
        openings = ["" if judge.own_check else _opened_thought(model, prompt) for prompt in prompts]
        may_stop_early = self.fixed_limit is None and not judge.own_check

        def is_over(number: int, new: list[int]) -> bool:
            """A base model never stops, so it is stopped once its text has gone on to something else."""
            if not may_stop_early or "\n" not in model.encoder.decode(new[-4:]):
                return False
            text = after_thoughts(openings[number] + model.encoder.decode(new))
            question = judge.questions[self.requests[number].row]
            return not open_thought(text) and end_of_turn(text, question) is not None

        for number, new in continue_all(model, prompts, limits, self.draw, self.seed, label, is_over):
            reply = as_reply(model, prompts[number], new)
            self.texts[number] = reply.text
            self.judgements[number] = judge(self.requests[number].row, openings[number] + reply.text, reply.cut_off)

    def _ask_with_budget(self, budget: int, label: str) -> None:
        """Only the words after the request for the final answer are judged."""
        prompts = [request.prompt for request in self.requests]
        for number, reasoning, answer in forced_replies(self.model, prompts, budget, self.draw, self.seed, label):
            row = self.requests[number].row
            last_line = reasoning.rpartition("\n")[2]
            question = self.judge.questions[row].continuing(last_line)
            self.texts[number] = reasoning + answer.text
            self.judgements[number] = self.judge(row, answer.text, answer.cut_off, question)

    def _numbers(self, row: int) -> range:
        """Those of a case's requests."""
        return range(row * self.samples, (row + 1) * self.samples)

    def finished_rows(self) -> list[int]:
        """The cases whose samples have all been judged."""
        rows = range(len(self.cases))
        return [row for row in rows if all(number in self.judgements for number in self._numbers(row))]

    def evaluation(self) -> Evaluation:
        """That of the finished cases."""
        rows = self.finished_rows()
        texts, judgements = [], []
        for row in rows:
            texts.append([self.texts[number] for number in self._numbers(row)])
            judgements.append([self.judgements[number] for number in self._numbers(row)])
        evaluation = Evaluation.of([self.cases[row] for row in rows], texts, judgements, self.judge.description)
        first_cut_row = rows[int(evaluation.cut_off.any(1).argmax())]
        return replace(
            evaluation,
            interrupted=len(rows) < len(self.cases),
            first_case=f"The first case reads {_ending_text(self.model, self.requests[0].prompt)!r}.",
            _first_cut=self._advice_on_cut(first_cut_row),
        )

    def _advice_on_cut(self, row: int) -> str:
        """The end of the sentence that says how many replies were cut off."""
        request = self.requests[row * self.samples]
        place = locate(self.cases[row], row)
        if self.budget is not None:
            remedy = "Their last words, after the budget, name none."
        elif len(request.prompt) + request.limit == self.model.encoder.context:
            remedy = f"{place} leaves no more room in the model's context. Shorten it."
        else:
            remedy = "Raise max_new_tokens, or give a budget."
        return f"at {request.limit} tokens before any answer, the first at {place}. {remedy}"


def _check_together(options: _Options, n_replies: int) -> None:
    """Fails for options that are each fine, but not in this combination."""
    if n_replies > MAX_REPLIES:
        raise WorkbenchError(f"That is {n_replies:,} replies, and the limit is {MAX_REPLIES:,}. Lower samples.")
    if options.samples > 1 and options.temperature == 0:
        raise WorkbenchError("At temperature 0 all the samples would be the same. Raise it, or leave samples out.")
    if options.budget is not None and options.max_new_tokens is not None:
        raise WorkbenchError("A budget sets the length of the replies. Leave max_new_tokens out.")


def _fixed_limit(model: Model, options: _Options) -> int | None:
    """The most tokens of any reply, or None if that follows from each case."""
    if options.max_new_tokens is not None:
        return check_count("max_new_tokens", options.max_new_tokens)
    if options.budget is not None:
        return forced_room(model, check_count("budget", options.budget))
    return None


def _opened_thought(model: Model, prompt: Ids) -> str:
    """The mark with which the template or a prefill has opened a thought, if it has."""
    ending = model.encoder.decode(prompt[-_PROMPT_END:])
    mark = open_thought(ending)
    return mark if mark and ending.rstrip().endswith(mark) else ""


def _ending_text(model: Model, prompt: Ids) -> str:
    text = "".join(model.encoder.sequence_texts(prompt[-_PROMPT_END:]))
    return f"…{text}" if len(prompt) > _PROMPT_END else text
