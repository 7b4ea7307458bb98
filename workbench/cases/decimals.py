"""A seeded generator of decimal comparisons."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from workbench.cases import case as case_types
from workbench.cases.case import Case, Prompt
from workbench.cases.templates import template_cases
from workbench.support.errors import WorkbenchError, check_choices, check_count, check_seed, did_you_mean


class _Phrasing(NamedTuple):
    question: str  # with {a} and {b}
    answer_start: str


PHRASINGS = {
    "bigger": _Phrasing("Which is bigger, {a} or {b}?", "The bigger number is"),
    "numbers-first": _Phrasing("{a} and {b}, which is bigger?", "The answer is"),
    "larger": _Phrasing("Which number is larger: {a} or {b}?", "The larger number is"),
    "maximum": _Phrasing("What is the maximum of {a} and {b}?", "The maximum is"),
    "compare": _Phrasing("Compare {a} with {b}. Which is greater?", "The greater one is"),
    "smaller": _Phrasing("Which is smaller, {a} or {b}?", "The smaller number is"),
    "smaller-numbers-first": _Phrasing("{a} and {b}, which is smaller?", "The answer is"),
    "minimum": _Phrasing("What is the minimum of {a} and {b}?", "The minimum is"),
}
_ASK_SMALLER = {PHRASINGS[name] for name in ("smaller", "smaller-numbers-first", "minimum")}


def decimal_cases(
    n: int = 600,
    *,
    phrasings: str | Sequence[str | tuple[str, str]] = ("bigger", "smaller"),
    kinds: str | Sequence[str] = ("trap", "agree", "same"),
    chat: bool = True,
    prefill: bool = True,
    seed: int = 0,
) -> list[Case]:
    """Returns `n` cases that compare two decimals with the same whole part, each pair in both orders.

    Pairs are of the `kinds` in turn. *trap*: the longer decimal is smaller (9.8, 9.36). *agree*: the longer one is
    bigger (9.3, 9.45). *same*: equal lengths. *teen*: a trap whose longer decimal ends in .11 to .19. A group is a kind
    and an order, the counterfactual is the other order, and pairs with the same fractional parts are related. A
    phrasing is a built-in name (see docs/cases.md), or your own (question with {a} and {b}, start of the answer).
    `chat=False` gives plain text, for models with no template. `prefill=False` leaves the start of the answer out.
    A case's `values` are its numbers as text, `a` and `b`.

        wb.decimal_cases(400)  # asks for the bigger and the smaller, as a liking for big digits would solve either
    """
    check_count("n", n, 2)
    if n % 2:
        raise WorkbenchError(f"n must be even, because each pair comes in both orders; try {n + 1}.")
    if isinstance(phrasings, str):
        phrasings = [phrasings]
    forms = [_read_phrasing(phrasing) for phrasing in phrasings]
    if not forms:
        raise WorkbenchError(f"Give at least one phrasing: {', '.join(PHRASINGS)}.")
    rng = random.Random(check_seed(seed))
    pools = _fraction_pairs()
    kinds = check_choices("kinds", kinds, pools)
    for kind in kinds:
        rng.shuffle(pools[kind])

    cases = []
    for number in range(n // 2):
        turn, place = divmod(number, len(kinds))  # each turn takes one pair of every kind, under one phrasing
        kind = kinds[place]
        small, big = pools[kind][turn % len(pools[kind])]
        whole = rng.randint(1, 20)
        form = forms[turn % len(forms)]
        smaller, bigger = f"{whole}.{small}", f"{whole}.{big}"
        asked, correct, wrong = ("smaller", smaller, bigger) if form in _ASK_SMALLER else ("bigger", bigger, smaller)
        template = _template(form, chat=chat, prefill=prefill)
        cases += _both_orders(template, correct, wrong, group=f"{kind}, {asked}", related=f".{small} < .{big}")
    return cases


def _both_orders(template: Prompt, correct: str, wrong: str, *, group: str, related: str) -> list[Case]:
    first, second = template_cases(
        template,
        {"a": [correct, wrong], "b": [correct, wrong]},
        correct=lambda values: correct if values["a"] != values["b"] else None,
        wrong=wrong,
        group=lambda values: f"{group} first" if values["a"] == correct else f"{group} second",
        related=related,
    )
    return [replace(first, counterfactual=second.prompt), replace(second, counterfactual=first.prompt)]


def _fraction_pairs() -> dict[str, list[tuple[str, str]]]:
    """(smaller, bigger) digits after the point: one or two of them, with no zero, and neither a prefix of the other."""
    fractions = sorted(str(value) for value in range(1, 100) if value % 10)  # text order is numeric order here
    pools: dict[str, list[tuple[str, str]]] = {"trap": [], "agree": [], "same": []}
    for small, big in combinations(fractions, 2):
        if big.startswith(small):
            continue
        if len(small) > len(big):
            pools["trap"].append((small, big))
        elif len(small) < len(big):
            pools["agree"].append((small, big))
        else:
            pools["same"].append((small, big))
    pools["teen"] = [(small, big) for small, big in pools["trap"] if small.startswith("1")]
    return pools


def _read_phrasing(form: str | tuple[str, str]) -> _Phrasing:
    if isinstance(form, str):
        if form not in PHRASINGS:
            raise WorkbenchError(
                f"Unknown phrasing {form!r}.{did_you_mean(form, PHRASINGS)} Choose from {', '.join(PHRASINGS)}, "
                "or give your own in a list: [('Is {a} or {b} more?', 'It is')]."
            )
        return PHRASINGS[form]
    if len(form) != 2 or "{a}" not in form[0] or "{b}" not in form[0]:
        raise WorkbenchError(f"A phrasing is (question with {{a}} and {{b}}, start of the answer), not {form!r}.")
    return _Phrasing(*form)


def _template(form: _Phrasing, *, chat: bool, prefill: bool) -> Prompt:
    """Any braces but those of the question's two slots are plain text."""
    question, answer_start = (text.replace("{", "{{").replace("}", "}}") for text in form)
    question = question.replace("{{a}}", "{a}").replace("{{b}}", "{b}")
    if not prefill:
        answer_start = ""
    if chat:
        return case_types.chat(question, prefill=answer_start)
    return f"{question} {answer_start}".rstrip()
