"""Does `wb.diagnose`, at its default settings, fix what the model says on held-out cases, and at what cost?

    python benchmarks/replies_repaired.py --text wikitext.txt decimals negation granite versions numbers roles places

Decimals and negation chose the settings of the training, with another seed. The last three errors were chosen before
that, by their rate of wrong replies alone, but "numbers" then showed that a reply's first words need a guard. Each
repair is also judged on other wordings and on neighbouring tasks. The diagnosis sees none of their cases, but its
exercises were written after sums had got worse, and practise the same kinds of skill. All prompts are model-written.
Finished runs are kept, so the script can resume.
"""

import argparse
import time
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from shared import remembered

import workbench as wb

BASE, CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NAMES = "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Mary Nick Paul Rose Sam Tom".split()  # noqa: SIM905
THINGS = "book lamp chair coat cup map ring bag key clock hat box pen bike boat door".split()  # noqa: SIM905
DRINKS = "tea coffee milk water juice wine beer soda lemonade cider".split()  # noqa: SIM905
SIZES = ["bigger", "smaller"]
OUTSIDE_TOKENS = 2048

load = lru_cache(1)(wb.load)


class Task(NamedTuple):
    model: str
    cases: list[wb.Case]
    reworded: dict[str, list[wb.Case]]  # the same skill, which should improve
    neighbours: dict[str, list[wb.Case]]  # other skills, which should not get worse


def either(template: Any, slots: dict[str, Any], is_first: Callable[[dict], bool], n: int, seed: int) -> list[wb.Case]:
    """Cases whose answer is the value of the slot "a" or that of "b"."""
    return wb.template_cases(
        template,
        slots,
        correct=lambda v: v["a"] if is_first(v) else v["b"],
        wrong=lambda v: v["b"] if is_first(v) else v["a"],
        n=n,
        seed=seed,
    )


def sums(prefill: str, n: int) -> list[wb.Case]:
    slots = {"a": range(11, 50), "b": range(11, 50)}
    template = wb.chat("What is {a} + {b}?", prefill=prefill)
    return wb.template_cases(
        template, slots, correct=lambda v: v["a"] + v["b"], wrong=lambda v: v["a"] + v["b"] + 10, n=n
    )


def whole_numbers(prefill: str, n: int) -> list[wb.Case]:
    slots = {"size": SIZES, "a": range(11, 99), "b": range(11, 99)}
    template = wb.chat("Which is {size}, {a} or {b}?", prefill=prefill)
    return either(template, slots, lambda v: (v["a"] > v["b"]) == (v["size"] == "bigger"), n, 0)


def unsearched(cases: list[wb.Case], others: list[wb.Case], seed: int) -> list[wb.Case]:
    """The others, without any pair of decimals that the diagnosis is fitted on."""
    split = wb.split_cases(cases, seed=seed)
    searched = {case.related for case in split.search + split.validation}
    return [case for case in others if case.related not in searched]


def decimals(seed: int) -> Task:
    cases = wb.decimal_cases(300, seed=seed)
    other_order = wb.decimal_cases(120, phrasings=["numbers-first", "smaller-numbers-first"], seed=seed + 100)
    neighbours = {"whole numbers": whole_numbers("The {size} number is", 48), "sums": sums("The sum is", 48)}
    reworded = {"numbers first": unsearched(cases, other_order, seed)}
    return Task("HuggingFaceTB/SmolLM2-360M-Instruct", cases, reworded, neighbours)


def version_pairs(wholes: list[int], fractions: list[int]) -> list[wb.Case]:
    """Such as 8.10 and 8.9, where the smaller number would come next as a version of software."""
    cases = []
    for whole, small, big in product(wholes, fractions, (8, 9)):
        right, wrong = f"{whole}.{big}", f"{whole}.{small}"
        for first, second in ((wrong, right), (right, wrong)):
            prompt = wb.chat(f"Which is bigger, {first} or {second}?")
            cases.append(wb.Case(prompt, right, wrong, group="versions", related=f"{wrong} < {right}"))
    return cases


def free_decimals(n: int, seed: int) -> list[wb.Case]:
    cases = wb.decimal_cases(n, kinds=["trap", "agree", "same", "teen"], prefill=False, seed=seed)
    return [case for case in cases if case.related not in (".11 < .8", ".11 < .9")]


def granite(seed: int) -> Task:
    neighbours = {"whole numbers": whole_numbers("", 24), "sums": sums("The sum is", 24)}
    return Task(GRANITE, free_decimals(240, seed), {"8.10 and 8.9": version_pairs([8, 9, 10], [10, 11])}, neighbours)


def versions(seed: int) -> Task:
    """The same, with pairs like 8.10 and 8.9 among the cases."""
    others = [case for case in free_decimals(128, seed) if case.related not in (".12 < .8", ".12 < .9")]
    cases = others + version_pairs([1, 5, 7, 8, 9, 10], [10, 11, 12])
    held_out = [case for case in wb.split_cases(cases, seed=seed).held_out if case.group == "versions"]
    return Task(GRANITE, cases, {"held-out pairs like 8.10 and 8.9": held_out}, granite(seed).neighbours)


def liking_neighbours() -> dict[str, list[wb.Case]]:
    drinks = {"a": DRINKS, "b": DRINKS}
    two_people = "Omar likes {a}, and Pia likes {b}. So we poured {who} some"
    one_liked = "There was {b} and {a}. {who} asked for {a}. So we poured {who} some"
    return {
        "two people's likings": either(
            two_people, drinks | {"who": ["Omar", "Pia"]}, lambda v: v["who"] == "Omar", 100, 0
        ),
        "what was asked for": either(one_liked, drinks | {"who": NAMES}, lambda v: True, 100, 0),
    }


def negation(seed: int) -> Task:
    slots = {"a": DRINKS, "b": DRINKS, "first": ["loves", "hates"], "second": ["loves", "hates"]}
    verbs = either(
        "Omar {first} {a} and {second} {b}. We gave Omar some", slots, lambda v: v["first"] == "loves", 200, 0
    )
    reworded = {"loves and hates": [case for case in verbs if case.values["first"] != case.values["second"]]}
    return Task(BASE, wb.read_cases(wb.data_path("negation.csv")), reworded, liking_neighbours())


def numbers(seed: int) -> Task:
    def ask(question: str, n: int) -> list[wb.Case]:
        def step(values: dict) -> int:
            return 1 if values["side"] == "after" else -1

        slots = {"side": ["before", "after"], "n": range(11, 99)}
        return wb.template_cases(
            wb.chat(question), slots, correct=lambda v: v["n"] + step(v), wrong=lambda v: v["n"] - step(v), n=n
        )

    reworded = {"counting": ask("When you count, which number is right {side} {n}?", 32)}
    neighbours = {"whole numbers": whole_numbers("The {size} number is", 100)}
    return Task(CHAT, ask("What number comes just {side} {n}?", 176), reworded, neighbours)


def roles(seed: int) -> Task:
    def ask(active: str, passive: str, doing: str, n: int) -> list[wb.Case]:
        slots = {"a": NAMES, "b": NAMES, "verb": [active, passive], "role": [doing, f"being {active}"]}
        template = "{a} {verb} {b}.\nQ: Who was {role}?\nA:"
        return either(template, slots, lambda v: (v["verb"] == active) == (v["role"] == doing), n, seed)

    reworded = {"another verb": ask("helped", "was helped by", "helping", 100)}
    return Task(BASE, ask("chased", "was chased by", "chasing", 300), reworded, liking_neighbours())


def places(seed: int) -> Task:
    def ask(here: str, there: str, n: int) -> list[wb.Case]:
        template = f"The {{a}} is in the {here} and the {{b}} is in the {there}. So in the {{place}} we found the"
        slots = {"a": THINGS, "b": THINGS, "place": [here, there]}
        return either(template, slots, lambda v: v["place"] == here, n, seed)

    return Task(BASE, ask("kitchen", "garden", 300), {"other places": ask("car", "attic", 100)}, liking_neighbours())


TASKS = {task.__name__: task for task in (decimals, negation, granite, versions, numbers, roles, places)}


def measure_elsewhere(model: wb.Model, task: Task, text: Path) -> dict[str, Any]:
    """Right replies on the other wordings and the neighbouring tasks, and the perplexity of the outside text."""
    rates = {
        name: 100 * wb.evaluate(model, cases).accuracy for name, cases in (task.reworded | task.neighbours).items()
    }
    return rates | {"perplexity": float(wb.perplexity(model, text, text_tokens=OUTSIDE_TOKENS))}


def run(task: Task, text: Path, seed: int, saved: Path) -> dict[str, Any]:
    model = load(task.model)
    start = time.perf_counter()
    diagnosis = wb.diagnose(model, task.cases, seed=seed)
    seconds = time.perf_counter() - start
    print(diagnosis, flush=True)
    diagnosis.repair.save(saved, overwrite=True)
    before = measure_elsewhere(model, task, text)
    with diagnosis.repair.applied(model):
        after = measure_elsewhere(model, task, text)
        replies = diagnosis.replies_after or wb.evaluate(model, diagnosis.replies_before.cases)
    row = {
        "verdict": diagnosis.verdict,
        "location": diagnosis.location,
        "kind": diagnosis.repair.kind,
        "neurons": len(diagnosis.repair.units),
        "held-out cases": len(replies.cases),
        "right replies before %": 100 * diagnosis.replies_before.accuracy,
        "right replies after %": 100 * replies.accuracy,
        "margins after %": 100 * diagnosis.overall.after.value,
        "offset's margins %": 100 * diagnosis.offset_accuracy,
        "best control's margins %": 100 * max((control.accuracy for control in diagnosis.controls), default=0),
        "KL × 1000": 1000 * diagnosis.kl,
        "rise in perplexity on --text %": 100 * (after.pop("perplexity") / before.pop("perplexity") - 1),
        "seconds": seconds,
    }
    for name in before:
        row |= {f"{name}, before %": before[name], f"{name}, after %": after[name]}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--text", type=Path, required=True, help="text from another source, for the perplexity")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("out/replies_repaired"), help="finished runs are kept here")
    args = parser.parse_args()
    for name in args.tasks:
        runs = {}
        for seed in args.seeds:
            measure = partial(run, TASKS[name](seed), args.text, seed, args.out / f"{name}-{seed}-repair.json")
            runs[f"seed {seed}"] = remembered(args.out / f"{name}-{seed}.json", measure)
        frame = pd.DataFrame.from_dict(runs, orient="index")
        frame = pd.concat([frame, frame.mean(numeric_only=True).to_frame("mean").T])
        print(f"\n{name}\n{frame.round(1).T.fillna('').to_string()}", flush=True)


if __name__ == "__main__":
    main()
