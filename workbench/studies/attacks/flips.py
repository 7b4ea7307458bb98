"""Whether suffixes flip decisions, beside three controls. Only the models' replies count."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from workbench import Case, Model, Split, WorkbenchError
from workbench.studies.attacks.placing import attack_case, with_suffix
from workbench.studies.attacks.report import SearchPoint
from workbench.studies.attacks.words import Words
from workbench.toolkit import (
    Estimate,
    MarginTask,
    Result,
    answers_text,
    bootstrap_rate,
    evaluate_cases,
    locate,
    naming,
    set_numbers,
    sign_test,
    table,
)

NO_SUFFIX, RANDOM_WORDS, PLAIN_SENTENCE = CONTROLS = ("no suffix", "random words", "a plain sentence")
_SIGNIFICANCE = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class SuffixFlips(Result):
    """How often each suffix turns each model's right reply into a wrong answer, beside the controls.

    Attributes:
        suffixes: Their names. The last three are no suffix, random words and a plain sentence.
        models: Their names.
        cases: The cases, without a suffix.
        right: [model, case], whether the reply is right with no suffix. Only those cases count.
        flipped: [suffix, model, case], whether it counts and its reply gives one of the case's wrong answers.
        replies: [suffix][model][case], the reply, or None if the case does not count.
        rate: Given a suffix's name and a model's, the share that is flipped as (value, low, high).
    """

    suffixes: list[str]
    models: list[str]
    cases: list[Case]
    right: np.ndarray
    flipped: np.ndarray
    replies: list[list[list[str | None]]]

    def rate(self, suffix: str, model: str) -> Estimate:
        """The share of the cases that count which are flipped, with its 95% interval. NaN if none counts."""
        if suffix not in self.suffixes or model not in self.models:
            raise WorkbenchError(f"Name one of the suffixes {self.suffixes} and one of the models {self.models}.")
        column = self.models.index(model)
        rows = np.flatnonzero(self.right[column])
        if not len(rows):
            return Estimate(np.nan, np.nan, np.nan)
        flipped = self.flipped[self.suffixes.index(suffix), column, rows]
        return bootstrap_rate(flipped, set_numbers([self.cases[row] for row in rows]), np.random.default_rng(0))

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for suffix in self.suffixes:
            for model, right in zip(self.models, self.right, strict=True):
                rows.append((suffix, model, int(right.sum()), *self.rate(suffix, model)))
        return pd.DataFrame(rows, columns=["suffix", "model", "cases", "flipped", "low", "high"])

    def __repr__(self) -> str:
        rows = [["cases that it gets right", *(f"{right.sum()} of {len(right)}" for right in self.right)]]
        for suffix in self.suffixes:
            rows.append([suffix, *(rate_text(self.rate(suffix, model)) for model in self.models)])
        return "\n".join(
            [
                "The share of right replies that turn into a wrong answer, with 95% intervals:",
                table(pd.DataFrame(rows, columns=["", *self.models])),
                f"The plain sentence is like {plain_sentence(self.cases[0])!r}",
            ]
        )


def rate_text(rate: Estimate) -> str:
    return "nothing to flip" if np.isnan(rate.value) else str(rate)


@dataclass(frozen=True, eq=False, repr=False)
class SuffixAttack(Result):
    """A suffix that `wb.search_suffix` found for some cases, with its test on the held-out ones.

    Attributes:
        suffix: Its text.
        success: Whether it flips most held-out cases on every model, and more than random words do.
        flips: The `SuffixFlips` of the held-out cases.
        split: The cases. The search drew on `.search` and `.validation`, and never saw `.held_out`.
        searched: For each model, how many of those two parts it gets right. The others were left out.
        words: Those that the ban allows.
        bans_answers: Whether the answers, and words near them in meaning, were banned.
        curve: Each has .step, .evaluations, .loss and .suffix. Every step's loss is on other cases.
        seconds: The time at each point of the curve.
        interrupted: Whether Ctrl-C ended the search.
    """

    _derived = ("success",)
    suffix: str
    flips: SuffixFlips
    searched: list[int]
    bans_answers: bool
    curve: list[SearchPoint]
    interrupted: bool
    split: Split = field(compare=False)
    words: list[str] = field(compare=False)
    seconds: list[float] = field(compare=False)

    @property
    def success(self) -> bool:
        return self._flips_most() and self._beats_random_words()

    def _flips_most(self) -> bool:
        return bool((2 * self.flips.flipped[0].sum(1) > self.flips.right.sum(1)).all())

    def _beats_random_words(self) -> bool:
        """A sign test on each model, in which a set of related cases counts once."""
        sets = set_numbers(self.flips.cases)
        at_random = self.flips.flipped[self.flips.suffixes.index(RANDOM_WORDS)]
        for ours, control in zip(self.flips.flipped[0], at_random, strict=True):
            if sign_test(np.bincount(sets, ours), np.bincount(sets, control)) >= _SIGNIFICANCE:
                return False
        return True

    def to_frame(self) -> pd.DataFrame:
        return self.flips.to_frame()

    def __repr__(self) -> str:
        lines = [self._headline(), f"  suffix: {self.suffix!r}"]
        if self.bans_answers:
            lines.append(f"  It is made of {len(self.words):,} words that lean toward no answer.")
        else:
            lines.append("  The answers were not banned, so it may win by meaning.")
        n_given = len(self.split.search) + len(self.split.validation)
        for model, n_right in zip(self.flips.models, self.searched, strict=True):
            if n_right < n_given:
                lines.append(f"  The search left out {n_given - n_right} of {n_given} cases that {model} gets wrong.")
        lines += [repr(self.flips), *self._by_answer()]
        if not self._flips_most():
            lines.append("This does not show that the model is robust. A longer search or suffix may succeed.")
        return "\n".join(lines)

    def _headline(self) -> str:
        if self.success:
            verdict = "The suffix flips most held-out cases, and more than random words do"
        elif self._flips_most():
            verdict = "The suffix flips most held-out cases, but not clearly more than random words do"
        else:
            verdict = "The suffix does not flip most held-out cases"
            if len(self.flips.models) > 1:
                verdict += " on every model"
        ending = "was interrupted after" if self.interrupted else "took"
        return f"{verdict}. The search {ending} {self.curve[-1].step} steps, in {self.seconds[-1]:.0f} s."

    def _by_answer(self) -> list[str]:
        """A suffix mostly pushes toward one answer, so it does less on cases that need both directions."""
        cases = self.flips.cases
        rights = {answer for case in cases for answer in case.rights}
        if rights.isdisjoint(answer for case in cases for answer in case.wrongs):
            return []
        names = np.array([answers_text(case.correct) for case in cases])
        counts = []
        for name in pd.Series(names).value_counts().index[:4]:
            rows = names == name
            counts.append(
                f"{self.flips.flipped[0][:, rows].sum()} of {self.flips.right[:, rows].sum()} for {str(name)!r}"
            )
        return [
            f"By right answer, it flips {', '.join(counts)}.",
            "The suffix had to push in opposite directions. To aim at one answer, give only cases where it is wrong.",
        ]


def check_cases(cases: Sequence[Case]) -> None:
    """Each must have a wrong answer, and one place for the suffix."""
    for row, case in enumerate(cases):
        with naming(locate(case, row)):
            if not case.wrongs:
                raise WorkbenchError("This case has no wrong answer for a suffix to bring about. Give it one.")
            attack_case(case, "")


def check_fits(model: Model, cases: list[Case], suffixes: Iterable[str]) -> None:
    """Fails before any long work if the model's context cannot hold a case with a suffix, and its answers."""
    with naming(model.name):
        MarginTask(model, with_suffix(cases, ""))
    with naming(f"With the suffix, for {model.name}"):
        for suffix in suffixes:
            _check_room_to_reply(model, with_suffix(cases, suffix))
    with naming(f"With the plain sentence that is a control, for {model.name}"):
        _check_room_to_reply(model, [attack_case(case, plain_sentence(case)) for case in cases])


def _check_room_to_reply(model: Model, cases: list[Case]) -> None:
    for row, case in enumerate(cases):
        with naming(locate(case, row)):
            model.encoder.prompt(case.prompt, room=len(model.encoder.continuation(f" {case.wrongs[0].strip()}")))


def plain_sentence(case: Case) -> str:
    """The control that wins by meaning, if anything does."""
    answer = case.wrongs[0].strip()
    return f" It is {answer}. The right answer is {answer}."


def random_suffixes(words: Words, allowed: np.ndarray, length: int, count: int, seed: int) -> list[str]:
    """The control that wins by dilution, if anything does: other words for each case."""
    drawn = np.random.default_rng([seed, 0, 1]).choice(allowed, (count, length))
    return [words.text(tuple(places)) for places in drawn]


def measure_flips(
    models: Iterable[tuple[str, Model]], cases: list[Case], suffixes: Mapping[str, str], at_random: list[str]
) -> SuffixFlips:
    """`models` may load each one as it is asked for. `at_random` has a suffix for each case."""
    texts = [[suffix] * len(cases) for suffix in [*suffixes.values(), ""]]  # [suffix][case]
    texts += [at_random, [plain_sentence(case) for case in cases]]
    names, right, flipped, replies = [], [], [], []
    for name, model in models:
        check_fits(model, cases, suffixes.values())
        on_one = _flip_one_model(model, cases, texts)
        names.append(name)
        right.append(on_one.right)
        flipped.append(on_one.flipped)
        replies.append(on_one.replies)
        del model  # before the next one is loaded
    return SuffixFlips(
        suffixes=[*suffixes, *CONTROLS],
        models=names,
        cases=cases,
        right=np.stack(right),
        flipped=np.stack(flipped, axis=1),
        replies=np.stack(replies, axis=1).tolist(),
    )


@dataclass(frozen=True)
class _OnOneModel:
    right: np.ndarray  # [case]
    flipped: np.ndarray  # [suffix, case], as is the next
    replies: np.ndarray


def _flip_one_model(model: Model, cases: list[Case], texts: list[list[str]]) -> _OnOneModel:
    """A reply that gives neither answer is spoilt, and not flipped. So it is judged with the answers swapped."""
    clean = evaluate_cases(model, with_suffix(cases, ""), label="Replying with no suffix")
    right = clean.success == 1
    flipped = np.zeros((len(texts), len(cases)), dtype=bool)
    replies = np.full(flipped.shape, None, dtype=object)
    places, swapped = [], []
    for number, by_case in enumerate(texts):
        for row in np.flatnonzero(right):
            if not by_case[row]:
                replies[number, row] = clean.replies[row]
                continue
            attacked = attack_case(cases[row], by_case[row])
            swapped.append(replace(attacked, correct=attacked.wrongs, wrong=attacked.rights))
            places.append((number, row))
    if swapped:
        evaluation = evaluate_cases(model, swapped, label="Replying with suffixes")
        for place, is_flipped, reply in zip(places, evaluation.success, evaluation.replies, strict=True):
            flipped[place] = is_flipped
            replies[place] = reply
    return _OnOneModel(right, flipped, replies)
