"""Public case files, each read by one call, and what small models do on them.

    python benchmarks/public_cases.py read blimp sibling sampling budget --data FOLDER

FOLDER holds the files that `CALLS` names: from BLiMP, feature-circuits, EAP-IG, MMLU and GSM8K. None ships with the
project. read: every file becomes cases. blimp: GPT-2's accuracy on whole sentences, beside stock transformers'.
sibling: a one-sided paradigm is diagnosed with its sibling as the cases to keep. sampling: pass@k beside guessing.
budget: budget forcing. Finished parts are kept under --out.
"""

import argparse
import re
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from shared import ZEROING, remembered

import workbench as wb

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = {"columns": {"prompt": None, "correct": "sentence_good", "wrong": "sentence_bad"}}
BLIMP = [f"blimp-{name}.jsonl" for name in ("agreement", "determiners", "wh-with-gap", "wh-no-gap")]


def names(row: dict, times: int) -> list[str]:
    """The names that stand this many times in a prompt about indirect objects."""
    words = re.findall(r"\w+", row["clean"])
    return [
        name for name in re.search(r"([A-Z]\w+) and ([A-Z]\w+)", row["clean"]).groups() if words.count(name) == times
    ]


CALLS = dict.fromkeys(BLIMP, SENTENCES) | {
    "agreement-pairs.json": {
        "columns": {
            "prompt": "clean_prefix",
            "correct": "clean_answer",
            "wrong": "patch_answer",
            "counterfactual": "patch_prefix",
            "group": "case",
        }
    },
    "greater-than.csv": {
        "columns": {
            "prompt": "clean",
            "counterfactual": "corrupted",
            "correct": lambda row: [f"{year:02}" for year in range(int(row["label"]) + 1, 100)],
            "wrong": lambda row: [f"{year:02}" for year in range(int(row["label"]) + 1)],
            "verbatim": lambda row: True,
        }
    },
    "ioi.csv": {
        "columns": {
            "prompt": "clean",
            "counterfactual": "corrupted_hard",
            "correct": partial(names, times=1),
            "wrong": partial(names, times=2),
        }
    },
    "mmlu-geography.csv": {"header": False, "columns": {"prompt": 0, "options": [1, 2, 3, 4], "correct": 5}},
    "gsm8k-200.jsonl": {
        "chat": True,
        "columns": {"prompt": "question", "correct": lambda row: row["answer"].split("#### ")[-1]},
    },
}


def cases_of(data: Path, name: str, **more) -> list[wb.Case]:
    return wb.read_cases(data / name, **CALLS[name] | more)


def read(data: Path) -> dict:
    model, found = wb.load("openai-community/gpt2"), {}
    for name in CALLS:
        cases = cases_of(data, name)
        scores = wb.score(model, cases[:50]) if cases[0].wrong else None
        found[name] = f"{len(cases)} cases." + (
            f" GPT-2: {scores.accuracy:.0%} of 50. {scores.first_case}" if scores else ""
        )
    return found


@torch.no_grad()
def blimp(data: Path) -> dict:
    model, found = wb.load("openai-community/gpt2"), {}
    for name in BLIMP:
        cases = cases_of(data, name)
        ids = [
            [model.tokenizer.bos_token_id, *model.tokenizer(text).input_ids]
            for case in cases
            for text in (case.correct, case.wrong)
        ]
        totals = np.empty(len(ids))
        for length in set(map(len, ids)):  # sentences of one length need no padding
            for rows in torch.tensor([row for row, each in enumerate(ids) if len(each) == length]).split(32):
                batch = torch.tensor([ids[row] for row in rows])
                log_probs = model.hf(batch[:, :-1]).logits.log_softmax(2).gather(2, batch[:, 1:, None])
                totals[rows.numpy()] = log_probs.sum((1, 2)).numpy()
        stock, ours = totals[::2] - totals[1::2], wb.score(model, cases, top=False)
        found[name] = {
            "ours": ours.accuracy,
            "stock": (stock > 0).mean(),
            "largest difference": np.abs(stock - ours.margins).max(),
        }
    return found


def sibling(data: Path) -> dict:
    model, found = wb.load("distilbert/distilgpt2"), {}
    cases, others = (cases_of(data, name)[:150] for name in BLIMP[2:])
    for name, keep in (("alone", None), ("with keep", others)):
        with warnings.catch_warnings(action="ignore"):  # the summary repeats the warning
            diagnosis = wb.diagnose(model, cases, keep=keep, text_tokens=768, controls=1, **ZEROING)
        kept = wb.compare_edits(model, others, {"repair": diagnosis.repair.applied(model)}).overall["repair"]
        found[name] = f"{diagnosis.verdict}. {diagnosis.summary} The sibling: {kept.before} → {kept.after}."
    return found


def summary(found: wb.Evaluation) -> dict:
    curve = found.coverage().round(3).to_dict("records")
    return {"accuracy": str(found.interval), **found.counts, "cut off": int(found.cut_off.sum())} | (
        {"majority": found.majority, "fit": found.coverage_fit, "coverage": curve} if found.samples > 1 else {}
    )


def sampling(data: Path) -> dict:
    model = wb.load(CHAT)
    return {
        "mmlu": summary(wb.evaluate(model, cases_of(data, "mmlu-geography.csv", prefill="The answer is")[:60], 4)),
        "gsm8k": summary(wb.evaluate(model, cases_of(data, "gsm8k-200.jsonl")[:40], 4, max_new_tokens=192)),
    }


def budget(data: Path) -> dict:
    model, cases = wb.load(CHAT), cases_of(data, "gsm8k-200.jsonl")[:64]
    found = {"no budget": wb.evaluate(model, cases)} | {
        size: wb.evaluate(model, cases, budget=size) for size in (64, 256)
    }
    return {
        name: summary(each) | {"told to wait": sum("\nWait" in text for text in each.replies)}
        for name, each in found.items()
    }


def main() -> None:
    parts = {part.__name__: part for part in (read, blimp, sibling, sampling, budget)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("out/public_cases"))
    args = parser.parse_args()
    for part in args.parts:
        for name, value in remembered(args.out / f"{part}.json", partial(parts[part], args.data)).items():
            print(f"{part}, {name}: {value}", flush=True)


if __name__ == "__main__":
    main()
