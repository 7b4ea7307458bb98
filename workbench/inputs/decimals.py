"""A seeded generator of decimal comparisons."""

import random
from collections.abc import Sequence
from itertools import combinations

from workbench.inputs import cases as case_types
from workbench.inputs.cases import Case, Prompt
from workbench.support.errors import WorkbenchError, check_choices, check_count, check_seed, did_you_mean

# name: (question, start of the answer)
PHRASINGS = {
    "bigger": ("Which is bigger, {a} or {b}?", "The bigger number is"),
    "numbers-first": ("{a} and {b}, which is bigger?", "The answer is"),
    "larger": ("Which number is larger: {a} or {b}?", "The larger number is"),
    "maximum": ("What is the maximum of {a} and {b}?", "The maximum is"),
    "compare": ("Compare {a} with {b}. Which is greater?", "The greater one is"),
    "smaller": ("Which is smaller, {a} or {b}?", "The smaller number is"),
    "smaller-numbers-first": ("{a} and {b}, which is smaller?", "The answer is"),
    "minimum": ("What is the minimum of {a} and {b}?", "The minimum is"),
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
    """`n` comparisons of two decimals with the same whole part, each pair in both orders.

    Pairs are of the `kinds` in turn. *trap*: the longer decimal is smaller (9.8, 9.36). *agree*: the longer one is
    bigger (9.3, 9.45). *same*: equal lengths. *teen*: a trap whose longer decimal ends in .11 to .19. A group is a kind
    and an order, the counterfactual is the other order, and pairs with the same fractional parts are related. A
    phrasing is a built-in name (see docs/cases.md), or your own (question with {a} and {b}, start of the answer).
    `chat=False` gives plain text, for models with no template. `prefill=False` leaves the start of the answer out.

        wb.decimal_cases(400)  # asks for the bigger and the smaller, as a liking for big digits would solve either
    """
    check_count("n", n, 2)
    if n % 2:
        raise WorkbenchError(f"n must be even, because each pair comes in both orders; try {n + 1}.")
    forms = [_phrasing(form) for form in ([phrasings] if isinstance(phrasings, str) else phrasings)]
    if not forms:
        raise WorkbenchError(f"Give at least one phrasing: {', '.join(PHRASINGS)}.")
    rng = random.Random(check_seed(seed))
    pools = _fraction_pairs()
    pools = {kind: pools[kind] for kind in check_choices("kinds", kinds, pools)}
    for pool in pools.values():
        rng.shuffle(pool)
    cases = []
    for number in range(n // 2):
        turn, kind = number // len(pools), list(pools)[number % len(pools)]
        small, big = pools[kind][turn % len(pools[kind])]
        whole = rng.randint(1, 20)
        form, bigger, smaller = forms[turn % len(forms)], f"{whole}.{big}", f"{whole}.{small}"
        asked, answers = ("smaller", (smaller, bigger)) if form in _ASK_SMALLER else ("bigger", (bigger, smaller))
        form = form if prefill else (form[0], "")
        first, second = _prompt(form, answers, chat), _prompt(form, answers[::-1], chat)
        for order, prompt, other in (("first", first, second), ("second", second, first)):
            group = f"{kind}, {asked} {order}"
            cases.append(Case(prompt, *answers, group=group, counterfactual=other, related=f".{small} < .{big}"))
    return cases


def _fraction_pairs() -> dict[str, list[tuple[str, str]]]:
    """(smaller, bigger) digits after the point: one or two of them, with no zero, and neither a prefix of the other."""
    fractions = sorted(str(value) for value in range(1, 100) if value % 10)  # text order is numeric order here
    pools: dict[str, list[tuple[str, str]]] = {"trap": [], "agree": [], "same": []}
    for small, big in combinations(fractions, 2):
        if not big.startswith(small):
            kind = "same" if len(small) == len(big) else "trap" if len(small) > len(big) else "agree"
            pools[kind].append((small, big))
    return pools | {"teen": [(small, big) for small, big in pools["trap"] if small.startswith("1")]}


def _phrasing(form: str | tuple[str, str]) -> tuple[str, str]:
    if isinstance(form, str):
        if form not in PHRASINGS:
            raise WorkbenchError(
                f"Unknown phrasing {form!r}.{did_you_mean(form, PHRASINGS)} Choose from {', '.join(PHRASINGS)}, "
                "or give your own in a list: [('Is {a} or {b} more?', 'It is')]."
            )
        return PHRASINGS[form]
    if len(form) != 2 or "{a}" not in form[0] or "{b}" not in form[0]:
        raise WorkbenchError(f"A phrasing is (question with {{a}} and {{b}}, start of the answer), not {form!r}.")
    return form[0], form[1]


def _prompt(form: tuple[str, str], numbers: tuple[str, str], chat: bool) -> Prompt:
    question = form[0].replace("{a}", numbers[0]).replace("{b}", numbers[1])
    return case_types.chat(question, prefill=form[1]) if chat else f"{question} {form[1]}".rstrip()
