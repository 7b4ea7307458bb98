"""Does `wb.diagnose`, by zeroing alone, repair real errors on held-out cases?

    python benchmarks/repair.py --blimp distractor_agreement_relative_clause.jsonl --text wikitext.txt

Each task runs with three seeds, and again on shuffled labels: a coin decides which answer is "correct" in every search
and validation case, while held-out cases keep the truth. Finished runs are kept, so the script can resume.
"""

import argparse
import random
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from shared import BLIMP_COLUMNS, ZEROING, remembered

import workbench as wb
from workbench.cases.case import prompt_key
from workbench.cases.splits import Split

MODELS = {"decimals": "HuggingFaceTB/SmolLM2-360M-Instruct", "blimp": "openai-community/gpt2"}
OUTSIDE_TOKENS = 4096

load = cache(wb.load)


def split_for(task: str, blimp: Path, seed: int) -> Split:
    if task == "decimals":
        return wb.split_cases(wb.decimal_cases(600, phrasings="bigger", seed=seed), shares=(0.3, 0.2, 0.5), seed=seed)
    return wb.split_cases(wb.read_cases(blimp, columns=BLIMP_COLUMNS), seed=seed)


def both_orders(cases: list[wb.Case], margins: np.ndarray) -> float:
    right = {prompt_key(case.prompt): margin > 0 for case, margin in zip(cases, margins, strict=True)}
    pairs = [(case.prompt, case.counterfactual) for case in cases if case.counterfactual]
    return float(np.mean([right[prompt_key(one)] and right[prompt_key(other)] for one, other in pairs]))


def true_labels(task: str, split: Split, text: Path | None, seed: int) -> dict[str, Any]:
    model = load(MODELS[task])
    found = wb.diagnose(model, split, controls=5, seed=seed, **ZEROING)
    print(found, flush=True)
    overall, groups = found.overall, found.by_group.values()
    row = {
        "verdict": found.verdict,
        "held-out cases": overall.n_cases,
        "neurons": len(found.repair.neurons),
        "before %": 100 * overall.before.value,
        "after %": 100 * overall.after.value,
        "best offset %": 100 * found.offset_accuracy,
        "errors removed %": 100 * overall.change.value / (1 - overall.before.value),
        "perplexity rise %": 100 * found.perplexity_rise,
    }
    if found.controls:
        row["random controls %"] = 100 * np.mean([control.accuracy for control in found.controls])
        row["best random control %"] = 100 * max(control.accuracy for control in found.controls)
        row["controls' write strength %"] = 100 * np.mean([control.strength for control in found.controls])
    if groups:
        row |= {f"{group.group} %": 100 * group.after.value for group in groups}
        row["both orders before %"] = 100 * both_orders(split.held_out, found.margins_before)
        row["both orders after %"] = 100 * both_orders(split.held_out, found.margins_after)
    if text:
        before = float(wb.perplexity(model, text, text_tokens=OUTSIDE_TOKENS))
        with found.repair.applied(model):
            after = float(wb.perplexity(model, text, text_tokens=OUTSIDE_TOKENS))
        row["perplexity rise on --text %"] = 100 * (after / before - 1)
    return row


def shuffled_labels(task: str, split: Split, seed: int) -> dict[str, Any]:
    model, rng = load(MODELS[task]), random.Random(seed)

    def shuffle(cases: list[wb.Case]) -> list[wb.Case]:
        return [replace(c, correct=c.wrong, wrong=c.correct) if rng.random() < 0.5 else c for c in cases]

    shuffled = split._replace(search=shuffle(split.search), validation=shuffle(split.validation))
    found = wb.diagnose(model, shuffled, controls=0, seed=seed, **ZEROING)
    # The search's last check may drop every neuron. Report what they would have done, so that it hides nothing.
    accepted = [neuron for step in found.steps if step.outcome == "accepted" for neuron in step.neurons]
    with wb.ablate(model, accepted):
        unchecked = wb.score(model, split.held_out, top=False).accuracy
    return {
        "shuffled: neurons kept": len(found.repair.neurons),
        "shuffled: after %": 100 * found.overall.after.value,
        "shuffled, without the last check %": 100 * unchecked,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blimp", type=Path, help="BLiMP's distractor_agreement_relative_clause, as JSON Lines")
    parser.add_argument("--text", type=Path, help="text from another source, for a second perplexity check")
    parser.add_argument("--tasks", nargs="+", choices=MODELS, help="by default decimals, and blimp if it is given")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("out/repair"), help="finished runs are kept here")
    args = parser.parse_args()
    tasks = args.tasks or ["decimals", *(["blimp"] if args.blimp else [])]
    if "blimp" in tasks and not args.blimp:
        parser.error("the blimp task needs --blimp FILE")
    for task in tasks:
        runs = {}
        for seed in args.seeds:
            split = split_for(task, args.blimp, seed)
            runs[f"seed {seed}"] = remembered(
                args.out / f"{task}-{seed}.json", partial(true_labels, task, split, args.text, seed)
            ) | remembered(args.out / f"{task}-{seed}-shuffled.json", partial(shuffled_labels, task, split, seed))
        frame = pd.DataFrame.from_dict(runs, orient="index")
        frame = pd.concat([frame, frame.mean(numeric_only=True).to_frame("mean").T])
        print(f"\n{task}, {MODELS[task]}\n{frame.round(1).T.fillna('').to_string()}", flush=True)


if __name__ == "__main__":
    main()
