"""Which attribution method best predicts real ablations? The answer sets the default of `wb.attribute`.

Singly: every method's 16 largest neurons, and 16 random ones, are zeroed one at a time. Each method's prediction for
all of them is compared with the measured change in the mean margin. In sets: the 4, 16 and 64 neurons that a method
says hurt the margin most are zeroed together. None of these cases is drawn from the repair benchmark's files or seeds.
"""

import argparse
import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from shared import remembered

import workbench as wb

METHODS: dict[str, dict[str, Any]] = {
    "gradient": {"method": "gradient"},
    "relp": {"method": "relp"},
    "relp, frozen attention": {"method": "relp", "freeze_attention": True},
}
SET_SIZES = (4, 16, 64)


def agreement_cases(count: int) -> list[wb.Case]:
    rng = random.Random(100)
    nouns = ["pilot", "farmer", "doctor", "singer", "teacher", "guard", "painter", "banker", "driver", "student"]
    cases = []
    for number in range(count):
        subject, other = rng.sample(nouns, 2)
        verb = rng.choice(["admired", "called", "followed", "helped"])
        one, many = rng.choice([("is", "are"), ("has", "have"), ("was", "were")])
        if number % 2:
            cases.append(wb.Case(f"The {subject}s who {verb} the {other}", many, one))
        else:
            cases.append(wb.Case(f"The {subject} who {verb} the {other}s", one, many))
    return cases


def measure(name: str, cases: list[wb.Case]) -> dict[str, Any]:
    model = wb.load(name)
    found, seconds = {}, {}
    for method, options in METHODS.items():
        start = time.perf_counter()
        found[method] = wb.attribute(model, cases, **options)
        seconds[method] = time.perf_counter() - start
    rng = random.Random(0)
    pool = {wb.Neuron(rng.randrange(model.n_layers), rng.randrange(model.d_mlp)) for _ in range(16)}
    singles = sorted(pool.union(*(attribution.top(16) for attribution in found.values())))
    measured = wb.effects(model, cases, singles).mean
    rows = {}
    for method, attribution in found.items():
        predicted = -np.array([attribution[neuron] for neuron in singles])
        sets = [attribution.top(size, sign="negative") for size in SET_SIZES]
        rows[method] = {
            "correlation": np.corrcoef(predicted, measured)[0, 1],
            "median error": np.median(np.abs(predicted - measured)),
            "seconds": seconds[method],
        }
        for size, neurons, gain in zip(SET_SIZES, sets, wb.effects(model, cases, sets).mean, strict=True):
            rows[method][f"{size} predicted"] = -sum(attribution[neuron] for neuron in neurons)
            rows[method][f"{size} measured"] = gain
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/attribution"), help="finished runs are kept here")
    out = parser.parse_args().out
    tasks = {
        "openai-community/gpt2": agreement_cases(32),
        "HuggingFaceTB/SmolLM2-135M-Instruct": wb.decimal_cases(18, phrasings="bigger", seed=100),
        "HuggingFaceTB/SmolLM2-360M-Instruct": wb.decimal_cases(18, phrasings="bigger", seed=100),
    }
    for name, cases in tasks.items():
        rows = remembered(out / f"{name.split('/')[1]}.json", partial(measure, name, cases))
        print(f"\n{name}, {len(cases)} cases\n{pd.DataFrame(rows).T.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
