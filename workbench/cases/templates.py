"""`wb.template_cases`: many cases from one prompt with slots.

1. Fill the slots in every way, or in a sample of the ways, and ask the user's functions for the answers.
2. A slot with few values, such as "before" or "after", names a case's group.
3. Cases are related if the other slots that decide the answer hold the same values, in any order. So a held-out case
   asks about something new, and is not a searched case with another filler.
4. A case's counterfactual is the nearest other filling for which its wrong answer is right.
"""

import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import combinations
from os.path import commonprefix
from string import Formatter
from typing import Any, NamedTuple

from workbench.cases.case import Case, Prompt, SlotValues, as_list, check_answers, check_prompt, prompt_text
from workbench.cases.splits import MIN_RELATED_SETS
from workbench.support.errors import WorkbenchError, check_count, check_seed, did_you_mean, naming

Values = dict[str, Any]
Rule = str | Callable[[Values], Any]  # a function of the slots' values, or a text with slots of its own
Filling = tuple[int, ...]  # for each slot, the place of its value

MAX_CASES = 100_000
_FEW_VALUES = 4
_ENOUGH_SETS = 3 * MIN_RELATED_SETS  # for a split
_TRIES_PER_CASE = 50  # fillings that are tried, where most have equal answers
_NEIGHBOURS = 32  # other values of one slot that are tried for a counterfactual
_PROBED = 16  # cases that show which slots decide the answer


def template_cases(
    template: Prompt,
    slots: Mapping[str, Iterable[Any]],
    *,
    correct: Rule,
    wrong: Rule | None = None,
    group: Rule | None = None,
    related: Rule | None = None,
    n: int = 600,
    seed: int = 0,
) -> list[Case]:
    """Returns the cases that come of filling a template's slots, or a sample of `n` of them, with their groups, related
    sets and counterfactuals.

        wb.template_cases("{a} plus {b} is", {"a": range(20), "b": range(20)}, correct=lambda v: v["a"] + v["b"])

    The template is text or `wb.chat(...)`, and is filled by `str.format`. `correct` and `wrong` take a dict of the
    slots' values and return an answer or a list of them; a text such as "{a}" does too. A filling is left out if its
    right and wrong answers are equal, or if `correct` returns None. `group` and `related` are given in the same way.
    """
    if check_count("n", n) > MAX_CASES:
        raise WorkbenchError(f"n is {n:,}, and the limit is {MAX_CASES:,}. Lower it.")
    filler = _Filler(check_prompt(template, "template"), slots, correct, wrong)
    rng = random.Random(check_seed(seed))
    fillings = filler.draw(n, rng)
    if group is None:
        groups = _default_groups(filler, fillings)
    else:
        groups = [filler.apply("group", group, filling) for filling in fillings]
    related = _default_sets(filler, fillings, rng) if related is None else related

    cases = []
    for filling, group_name in zip(fillings, groups, strict=True):
        answers = filler.answers(filling)
        assert answers is not None
        prompt = filler.prompt(filling)
        set_name = filler.apply("related", related, filling)
        counterfactual = _find_counterfactual(filler, filling, answers, related, rng)
        with naming(filler.describe(filling)):
            case = Case(
                prompt,
                answers.correct,
                answers.wrong,
                group=group_name,
                related=set_name,
                counterfactual=counterfactual,
                values=SlotValues(filler.values(filling)),
                source=filler.describe(filling),
            )
        cases.append(case)
    return cases


class _Answers(NamedTuple):
    correct: str | list[str]
    wrong: str | list[str] | None


def _stripped(answers: str | list[str] | None) -> set[str]:
    return {answer.strip(" ") for answer in as_list(answers)}


class _Filler:
    """A template with its slots and its rules for the answers."""

    def __init__(self, template: Prompt, slots: Mapping[str, Iterable[Any]], correct: Rule, wrong: Rule | None) -> None:
        self.template = template
        self.slots = _check_slots(template, slots)
        self.sizes = [len(values) for values in self.slots.values()]
        self._correct = correct
        self._wrong = wrong
        self._answers: dict[Filling, _Answers | None] = {}

    def values(self, filling: Filling) -> Values:
        return {name: values[place] for (name, values), place in zip(self.slots.items(), filling, strict=True)}

    def describe(self, filling: Filling) -> str:
        """How an error names a filling."""
        return "With " + ", ".join(f"{name}={value!r:.60}" for name, value in self.values(filling).items())

    def apply(self, name: str, rule: Rule, filling: Filling) -> Any:
        values = self.values(filling)
        try:
            return rule.format(**values) if isinstance(rule, str) else rule(values)
        except Exception as error:
            raise WorkbenchError(
                f"{self.describe(filling)}: {name} raised {error!r}. It must be a function of one dict of the slots' "
                "values, or a text with those slots."
            ) from error

    def prompt(self, filling: Filling) -> Prompt:
        if isinstance(self.template, str):
            return str(self.apply("the template", self.template, filling))
        return [turn | {"content": self.apply("the template", turn["content"], filling)} for turn in self.template]

    def answers(self, filling: Filling) -> _Answers | None:
        """None for a filling that is left out."""
        if filling not in self._answers:
            self._answers[filling] = self._ask_rules(filling)
        return self._answers[filling]

    def _ask_rules(self, filling: Filling) -> _Answers | None:
        correct = self.apply("correct", self._correct, filling)
        if correct is None:
            return None
        wrong = None if self._wrong is None else self.apply("wrong", self._wrong, filling)
        with naming(self.describe(filling)):
            correct = check_answers(correct, "correct", verbatim=False)
            if wrong is not None:
                wrong = check_answers(wrong, "wrong", verbatim=False)
        if isinstance(wrong, list):  # such as all the months, among them the right one
            wrong = [answer for answer in wrong if answer.strip(" ") not in _stripped(correct)]
        if wrong == [] or _stripped(correct) & _stripped(wrong):
            return None
        return _Answers(correct, wrong)

    def draw(self, count: int, rng: random.Random) -> list[Filling]:
        """Up to `count` fillings that are not left out, in the order of the slots' values."""
        total = min(math.prod(self.sizes), sys.maxsize)
        fillings = []
        for number in rng.sample(range(total), min(total, _TRIES_PER_CASE * count)):
            places = []
            for size in self.sizes:
                number, place = divmod(number, size)
                places.append(place)
            if self.answers(tuple(places)) is not None:
                fillings.append(tuple(places))
            if len(fillings) == count:
                break
        if not fillings:
            raise WorkbenchError(
                "No case is left: for every filling, correct returned None or the same answer as wrong. Check both."
            )
        return sorted(fillings)

    def with_other_value(self, filling: Filling, slot: int, rng: random.Random) -> Iterator[Filling]:
        """Fillings that differ from this one in one slot."""
        for place in rng.sample(range(self.sizes[slot]), min(self.sizes[slot], _NEIGHBOURS)):
            if place != filling[slot]:
                yield (*filling[:slot], place, *filling[slot + 1 :])

    def with_two_swapped(self, filling: Filling) -> Iterator[Filling]:
        """Fillings in which two slots have each other's values."""
        columns = list(self.slots.values())
        for first, second in combinations(range(len(filling)), 2):
            one, other = columns[first][filling[first]], columns[second][filling[second]]
            if one != other and other in columns[first] and one in columns[second]:
                swapped = list(filling)
                swapped[first], swapped[second] = columns[first].index(other), columns[second].index(one)
                yield tuple(swapped)


def _check_slots(template: Prompt, slots: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    """Each slot's distinct values. The template and `slots` must name the same slots."""
    if not isinstance(slots, Mapping) or not slots:
        raise WorkbenchError(
            f"slots must give each slot's values, as in {{'month': ['May', 'June']}}, not {slots!r:.80}."
        )
    try:
        fields = [field for _, field, _, _ in Formatter().parse(prompt_text(template)) if field is not None]
    except ValueError as error:
        raise WorkbenchError(f"The template is not valid ({error}). Write a plain brace as {{{{ or }}}}.") from error
    named = {field.replace("[", ".").partition(".")[0] for field in fields}
    for name in sorted(named - set(slots)):
        raise WorkbenchError(
            f"The template has the slot {{{name}}}, and slots lacks it.{did_you_mean(name, map(str, slots))} "
            "Write a plain brace as {{ or }}."
        )
    checked = {}
    for name, values in slots.items():
        if name not in named:
            raise WorkbenchError(f"The template has no slot {{{name}}}. Add it there, or leave it out of slots.")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise WorkbenchError(f"The slot {name!r} needs a list of values, not {values!r:.80}.")
        if isinstance(values, set | frozenset):  # its order changes from run to run
            values = sorted(values, key=repr)
        checked[name] = list({repr(value): value for value in values}.values())
        if not checked[name]:
            raise WorkbenchError(f"The slot {name!r} has no values. Give it at least one.")
    return checked


def _default_groups(filler: _Filler, fillings: list[Filling]) -> list[str | None]:
    """The values of the slots that have few. With no such slot, the right answer, if there are few of those."""
    names = [name for name, values in filler.slots.items() if 1 < len(values) <= _FEW_VALUES]
    if names and len(names) < len(filler.slots):
        return [", ".join(str(filler.values(filling)[name]) or "(empty)" for name in names) for filling in fillings]
    rights: list[str | None] = [
        as_list(answers.correct)[0].strip() for answers in filter(None, map(filler.answers, fillings))
    ]
    return rights if 1 < len(set(rights)) <= _FEW_VALUES else [None] * len(fillings)


def _default_sets(filler: _Filler, fillings: list[Filling], rng: random.Random) -> Rule:
    """By the slots of many values that decide the answer. If that gives too few sets to split, more slots count."""
    names = list(filler.slots)
    wide = [slot for slot, size in enumerate(filler.sizes) if size > _FEW_VALUES]
    probed = rng.sample(fillings, min(len(fillings), _PROBED))
    deciding = [slot for slot in wide if any(_decides(filler, filling, slot, rng) for filling in probed)]

    def name_set(slots: Iterable[int], values: Values) -> str:
        return ", ".join(sorted(str(values[names[slot]]) for slot in slots))

    for slots in (deciding, wide):
        if len({name_set(slots, filler.values(filling)) for filling in fillings}) >= _ENOUGH_SETS:
            return partial(name_set, slots)
    return partial(name_set, range(len(names)))


def _decides(filler: _Filler, filling: Filling, slot: int, rng: random.Random) -> bool:
    """Whether another value in this slot gives another right answer."""
    variants = [filling, *filler.with_other_value(filling, slot, rng)]
    rights = {frozenset(_stripped(answers.correct)) for answers in map(filler.answers, variants) if answers}
    return len(rights) > 1


def _find_counterfactual(
    filler: _Filler, filling: Filling, answers: _Answers, related: Rule, rng: random.Random
) -> Prompt | None:
    """It has another right answer. In order of importance, it also has as many words, as patching needs as many tokens;
    this case's wrong answer as its right one; the same related set; and the most letters in common at both ends.
    """
    neighbours = list(filler.with_two_swapped(filling))
    for slot in range(len(filling)):
        neighbours += filler.with_other_value(filling, slot, rng)
    text = prompt_text(filler.prompt(filling))
    rights, wrongs = _stripped(answers.correct), _stripped(answers.wrong)
    own_set = filler.apply("related", related, filling)
    ranked = []
    for neighbour in neighbours:
        other_answers = filler.answers(neighbour)
        if other_answers is None or _stripped(other_answers.correct) & rights:
            continue
        other = prompt_text(filler.prompt(neighbour))
        flips = bool(_stripped(other_answers.correct) & wrongs)
        is_related = filler.apply("related", related, neighbour) == own_set
        alike = len(commonprefix([text, other])) + len(commonprefix([text[::-1], other[::-1]]))  # noqa: RUF071
        ranked.append((len(other.split()) == len(text.split()), flips, is_related, alike, neighbour))
    return filler.prompt(max(ranked)[-1]) if ranked else None
