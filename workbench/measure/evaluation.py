"""Is what the model says right?"""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from workbench.inputs.cases import Case, answers_text, group_rows, locate, prompt_text
from workbench.inputs.reading import Cases, read_cases
from workbench.loading.model import Model, check_model
from workbench.measure import coverage
from workbench.measure.checks import CHECKS, Check, Judgement, check_answerable, default_check, judge_reply
from workbench.measure.forcing import ANSWER, forced_replies, forced_room
from workbench.measure.generation import as_reply, continue_all, sampler
from workbench.measure.robustness import Judged, rate_of
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_seed, naming
from workbench.support.results import table

OUTCOMES = {True: "right", False: "wrong", None: "no answer"}
_NAMES = {"exact": "the exact answer", "number": "the final number", "letter": "the option's letter"}
TEMPERATURE = 0.7  # with several samples
# Tokens: beyond a continuation's answer, for a reply, and for one that works out a number.
_SPARE, _FREE, _WORKED = 6, 64, 256
_MORE_TOKENS = "Raise max_new_tokens, or give a budget."


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Judged):
    """Generated replies, each of them right, wrong or no answer. Arrays are [case, sample]."""

    _derived = ("accuracy", "by_group", "counts")
    cases: list[Case]
    texts: list[list[str]]
    outcomes: np.ndarray  # "right", "wrong" or "no answer"
    answers: list[list[str | None]]  # what was read out of each reply
    cut_off: np.ndarray  # whether a reply reached the limit on its tokens before it gave an answer
    check: str  # how the replies were judged
    max_new_tokens: int
    interrupted: bool = False  # by Ctrl-C, so `cases` holds only those that were finished
    first_case: str = field(default="", compare=False)  # how its prompt was put to the model
    _remedy: str = _MORE_TOKENS  # for replies that were cut off

    @property
    def samples(self) -> int:
        return int(self.outcomes.shape[1])

    @property
    def replies(self) -> list[Any]:
        """Each case's reply, or with several samples a list of them."""
        return [own[0] for own in self.texts] if self.samples == 1 else self.texts

    @property
    def counts(self) -> dict[str, int]:
        return {name: int((self.outcomes == name).sum()) for name in OUTCOMES.values()}

    @property
    def success(self) -> np.ndarray:
        return np.asarray((self.outcomes == "right").mean(1))

    def pass_at(self, k: int) -> float:
        """The share of cases in which at least one of k samples is right, by the unbiased estimator."""
        return float(self._passes(k).mean())

    @property
    def majority(self) -> float:
        """The accuracy of each case's commonest answer. A tie counts as a random choice among its answers."""
        return float(self._votes[1].mean())

    @property
    def coverage_fit(self) -> tuple[float, float] | None:
        """(a, b) of the curve exp(a × k ** b) through pass@k, or None if too few points lie between 0 and 1."""
        return coverage.fit_coverage(np.array([self.pass_at(k + 1) for k in range(self.samples)]))

    def coverage(self) -> pd.DataFrame:
        """For each k: pass@k with the ends of its 95% interval, the fitted curve, and the guessing control."""
        ks, (a, b) = np.arange(1, self.samples + 1), self.coverage_fit or (np.nan, 0)
        frame = pd.DataFrame(
            [rate_of(self.cases, self._passes(k)) for k in ks.tolist()], columns=["pass", "pass_low", "pass_high"]
        )
        frame.insert(0, "k", ks)
        return frame.assign(fitted=np.exp(a * ks**b), guessing=coverage.guessing(self.cases, self.samples))

    def to_frame(self) -> pd.DataFrame:
        """One row for each reply."""
        rows = [
            (prompt_text(case.prompt), answers_text(case.correct), case.group, sample, *each)
            for case, *own in zip(self.cases, self.texts, self.answers, self.outcomes, self.cut_off, strict=True)
            for sample, each in enumerate(zip(*own, strict=True))
        ]
        frame = pd.DataFrame(
            rows, columns=["prompt", "correct", "group", "sample", "reply", "answer", "outcome", "cut_off"]
        )
        return frame if self.samples > 1 else frame.drop(columns="sample")

    def __repr__(self) -> str:
        counts = "{} right, {} wrong and {} with no answer".format(*self.counts.values())
        lines = [f"{self.interval} right: {counts}, judged by {self.check}.", *self._cut_off_advice()]
        if self.interrupted:
            lines.append(f"Interrupted: these are the {len(self.cases)} cases with the shortest prompts.")
        lines += self._robustness_lines()
        if self.samples > 1:
            shown = self.coverage().query("k == k.max() or k in [1, 2, 4, 8, 16, 32, 64, 128, 256]")
            shown = shown[["k", "pass", "fitted", "guessing"]].rename(columns={"pass": "pass@k"}).dropna(axis=1)
            lines.append(f"A majority vote of {self.samples} samples: {rate_of(self.cases, self._votes[1])}.")
            lines.append(table(shown.set_index("k").map("{:.1%}".format).reset_index()))
        groups = [
            (name, len(rows), *(f"{(self.outcomes[rows] == each).mean():.1%}" for each in OUTCOMES.values()))
            for name, rows in group_rows(self.cases).items()
        ]
        if groups:
            lines.append(table(pd.DataFrame(groups, columns=["group", "cases", *OUTCOMES.values()])))
        for each in self.to_frame().groupby("outcome").head(2).sort_values("outcome", ascending=False).itertuples():
            lines.append(f"{each.outcome:>9}: {_shortened(each.prompt, 70)!r} → {_shortened(each.reply, 90)!r}")
        return "\n".join([*lines, self.first_case])

    def warn_if_cut_off(self) -> None:
        for advice in self._cut_off_advice():
            warnings.warn(advice, stacklevel=3)

    def _passes(self, k: int) -> np.ndarray:
        if check_count("k", k) > self.samples:
            raise WorkbenchError(
                f"pass@{k} needs {k} samples of each case, and there are {self.samples}. Pass samples={k}."
            )
        return coverage.pass_at((self.outcomes == "right").sum(1), self.samples, k)

    @cached_property
    def _votes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each case, the share of its samples that give the commonest answer, and whether that one is right."""
        found = np.zeros((2, len(self.cases)))
        for row, (answers, outcomes) in enumerate(zip(self.answers, self.outcomes, strict=True)):
            if votes := Counter(pair for pair in zip(answers, outcomes, strict=True) if pair[1] != OUTCOMES[None]):
                most = max(votes.values())
                found[:, row] = (
                    most / self.samples,
                    np.mean([each[1] == "right" for each in votes if votes[each] == most]),
                )
        return found[0], found[1]

    def _confidence(self) -> tuple[np.ndarray, np.ndarray] | None:
        return self._votes if self.samples > 1 else None

    def _cut_off_advice(self) -> list[str]:
        if not self.cut_off.any():
            return []
        row = int(self.cut_off.any(1).argmax())
        return [
            f"{self.cut_off.sum()} of {self.cut_off.size} replies were cut off at {self.max_new_tokens} tokens "
            f"before any answer, the first at {locate(self.cases[row], row)}. {self._remedy}"
        ]


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"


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
) -> Evaluation:
    """Generate a reply to each case, and judge it as right, wrong or no answer.

        wb.evaluate(model, [wb.Case(wb.chat("What is 7 times 8?"), "56")]).replies

    `check` is "exact", "number" (the final one), "letter", or a function of (reply, case) that returns True, False or
    None. By default it follows from each case's answers, and so does `max_new_tokens`. One sample is greedy; several
    are drawn at `temperature` 0.7. With a `budget`, the model reasons for exactly that many tokens and is then asked
    for its final answer. Ctrl-C returns the cases that are finished.
    """
    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "budget": budget,
        "seed": seed,
    }
    try:
        found = evaluate_cases(model, read_cases(cases), samples, check, **options)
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
    label: str = "Replying",
) -> Evaluation:
    """For the studies. It does not warn, and Ctrl-C is raised, with the evaluation so far as its `finished`."""
    check_model(model)
    samples, seed = check_count("samples", samples), check_seed(seed)
    if check is not None and not callable(check):
        check_choice("check", check, CHECKS)
    draw = sampler(TEMPERATURE * (samples > 1) if temperature is None else temperature, seed)
    if samples > 1 and temperature == 0:
        raise WorkbenchError("At temperature 0 all the samples would be the same. Raise it, or leave samples out.")
    if budget is not None and max_new_tokens is not None:
        raise WorkbenchError("A budget sets the length of the replies. Leave max_new_tokens out.")
    checks = [check or default_check(case) for case in cases]
    if budget is not None:
        limit = forced_room(model, check_count("budget", budget))
    else:
        limit = check_count(
            "max_new_tokens", _tokens_needed(model, cases, checks) if max_new_tokens is None else max_new_tokens
        )
    prompts = []
    for row, case in enumerate(cases):
        with naming(locate(case, row)):
            check_answerable(case, checks[row])
            prompts += [model.encoder.prompt(case.prompt, room=limit if budget or max_new_tokens else 1).ids] * samples
    remedy = _MORE_TOKENS if budget is None else "Their last words, after the budget, name none."
    longest = int(np.argmax(list(map(len, prompts))))
    if (context := model.encoder.context) and len(prompts[longest]) + limit > context:
        limit, row = context - len(prompts[longest]), longest // samples
        remedy = f"{locate(cases[row], row)} leaves no more room in the model's context. Shorten it, or leave it out."
    if budget is None:
        found = continue_all(model, prompts, limit, draw, seed, label)
        replies = ((row, "", as_reply(model, prompts[row], new)) for row, new in found)
    else:
        replies = forced_replies(model, prompts, budget, draw, seed, label)  # type: ignore[assignment]
    judged: dict[int, tuple[str, Judgement]] = {}

    def result(rows: Sequence[int]) -> Evaluation:
        grid = [[judged[row * samples + sample] for sample in range(samples)] for row in rows]
        names = sorted({"your check" if callable(each) else _NAMES[each] for each in checks})
        tail = "".join(model.encoder.sequence_texts(prompts[0][-60:]))
        return Evaluation(
            [cases[row] for row in rows],
            [[text for text, _ in own] for own in grid],
            np.array([[OUTCOMES[each.right] for _, each in own] for own in grid]),
            [[each.answer for _, each in own] for own in grid],
            np.array([[each.cut_off for _, each in own] for own in grid]),
            " or ".join(names),
            limit,
            len(rows) < len(cases),
            f"The first case reads {'…' * (len(prompts[0]) > 60) + tail!r}.",
            remedy,
        )

    try:
        for row, reasoning, reply in replies:
            case = cases[number := row // samples]
            if reasoning and not callable(check):  # a forced answer continues a text, whatever the prompt was
                case = replace(case, prompt=ANSWER)
            with naming(locate(case, number)):
                judged[row] = reasoning + reply.text, judge_reply(reply, case, checks[number])
    except KeyboardInterrupt as interruption:
        if done := [row for row in range(len(cases)) if all(row * samples + each in judged for each in range(samples))]:
            vars(interruption)["finished"] = result(done)
        raise
    return result(range(len(cases)))


def _tokens_needed(model: Model, cases: Sequence[Case], checks: Sequence[Check]) -> int:
    def needed(case: Case, check: Check) -> int:
        if callable(check) or check == "number" or model.template_args.get("enable_thinking"):
            return _FREE if case.wrongs and check == "number" else _WORKED
        longest = max(len(model.encoder.continuation(answer)) for answer in case.rights + case.wrongs)
        return longest + (_SPARE if case.is_continued else _FREE)

    return max(map(needed, cases, checks))
