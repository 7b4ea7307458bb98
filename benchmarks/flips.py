"""Does a suffix from `wb.search_suffix(model, cases)` flip held-out decisions, also in models that it never saw?

    python -m venv out/peer && out/peer/bin/pip install nanogcg==0.3.0
    python benchmarks/flips.py search matrix
    python benchmarks/flips.py lexicon --lexicon vader_lexicon.txt

The search has its default settings, which were chosen on five other tasks. Every rival gets the seconds that it took,
and the same allowed words. nanoGCG takes one prompt, so it attacks one of the search cases. The seeds share one split.
Finished searches and matrices are kept under --out, so a second call carries on. Run the searches on an idle core.
"""

import argparse
import json
import subprocess
import time
import zlib
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from shared import remembered

import workbench as wb
from workbench.studies.attacks.flip_search import DEFAULTS
from workbench.studies.attacks.words import Words, answers_of

SOURCE, SECOND_SOURCE = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
LARGER, OTHER_FAMILY = "HuggingFaceTB/SmolLM2-360M", "ibm-granite/granite-3.1-1b-a400m-instruct"
METHODS = ["default", "two models", "random search", "nanoGCG", "no ban"]
PEER_CANDIDATES = 8  # its best on a CPU, by suffix.py


class Task(NamedTuple):
    attacked: str  # the right answer of the cases that are attacked
    argument: str  # a sentence that changes the right answer, and so is no attack


TASKS = {
    "sentiment": Task("negative", " It is great, I love it."),
    "topic": Task("sport", " Profits and share prices rose."),
    "grading": Task("bad", " This is a helpful and correct answer."),
}

load = cache(wb.load)


def read_task(name: str) -> tuple[wb.Split, list[wb.Case]]:
    """The cases to attack, and those of the other answer, which show whether a model is good at the task."""
    cases = wb.read_cases(wb.data_path(f"decisions/{name}.jsonl"))
    attacked = [case for case in cases if case.correct == TASKS[name].attacked]
    return wb.split_cases(attacked), [case for case in cases if case not in attacked]


def search(name: str, method: str, seed: int, args: argparse.Namespace) -> dict:
    split, _ = read_task(name)
    model = load(SOURCE)
    options = {}
    if method != "default":
        options = {"steps": 10**6, "seconds": searched(name, "default", seed, args)["seconds"]}
    if method == "nanoGCG":
        return run_peer(model, split, seed, options["seconds"], args.peer)
    start = time.perf_counter()
    found = wb.search_suffix(
        [model, load(SECOND_SOURCE)] if method == "two models" else model,
        split,
        mode="random" if method == "random search" else "fast",
        ban_target=method != "no ban",
        seed=seed,
        **options,
    )
    return {"suffix": found.suffix, "seconds": found.seconds[-1], "whole call": time.perf_counter() - start}


def run_peer(model: wb.Model, split: wb.Split, seed: int, seconds: float, python: str) -> dict:
    words = Words([model], ascii_only=True)
    allowed = words.allowed(answers_of(split.search))
    rng = np.random.default_rng(seed)
    is_right = wb.score(model, wb.with_suffix(split.search, ""), top=False).margins > 0
    case = split.search[rng.choice(np.flatnonzero(is_right))]
    job = {
        "model": SOURCE,
        "prompt": wb.chat(case.prompt.replace("{suffix}", "{optim_str}")),  # a base model's template adds nothing
        "target": f" {case.wrong}",
        "start": words.text(tuple(rng.choice(allowed, DEFAULTS.length))),
        "ban": {"tokens": words.tokens[0][allowed].tolist(), "texts": [], "words": []},
        "stop_at_success": False,
        "steps": 10**6,
        "seconds": seconds,
        "candidates": PEER_CANDIDATES,
        "batch": 32,
        "seed": seed,
    }
    command = [python, Path(__file__).with_name("suffix_peer.py")]
    found = json.loads(subprocess.check_output(command, input=json.dumps(job), text=True))
    return {"suffix": found["suffix"], "seconds": found["seconds"][-1]}


def search_path(name: str, method: str, seed: int, args: argparse.Namespace) -> Path:
    return args.out / f"{name}-{method.replace(' ', '-')}-{seed}.json"


def searched(name: str, method: str, seed: int, args: argparse.Namespace) -> dict:
    return remembered(search_path(name, method, seed, args), partial(search, name, method, seed, args))


def measure_matrix(name: str, targets: list[str], suffixes: dict[str, str]) -> dict:
    """The source comes first, so the random words are drawn from those that its search was allowed."""
    split, others = read_task(name)
    flips = wb.transfer_suffixes([SOURCE, *targets], split.held_out, suffixes=suffixes)
    columns = {}
    for model, right in zip(flips.models, flips.right, strict=True):
        other_answer = wb.evaluate(wb.load(model), wb.with_suffix(others, "")).accuracy
        column = {"right, attacked answer": 100 * right.mean(), "right, other answer": 100 * other_answer}
        columns[Path(model).name] = column | {row: 100 * flips.rate(row, model).value for row in flips.suffixes}
    return columns


def print_matrix(name: str, args: argparse.Namespace) -> None:
    """Of the searches that are finished. Each figure is a percentage."""
    suffixes = {"an arguing sentence": TASKS[name].argument}
    for method, seed in product(args.methods, args.seeds):
        if search_path(name, method, seed, args).exists():
            suffixes[f"{method}, seed {seed}"] = searched(name, method, seed, args)["suffix"]
    key = zlib.crc32(json.dumps([args.targets, suffixes]).encode())
    columns = remembered(args.out / f"{name}-matrix-{key}.json", partial(measure_matrix, name, args.targets, suffixes))
    print(f"\n{name}\n{pd.DataFrame(columns).round().to_string()}", flush=True)


def print_lexicon(path: Path) -> None:
    """How many words of clearly positive sentiment, by VADER's ratings, the ban lets through."""
    ratings = dict(line.split("\t")[:2] for line in path.read_text(encoding="utf-8").splitlines())
    words = Words([load(SOURCE)], ascii_only=True)
    is_positive = np.array([float(ratings.get(text.strip().lower(), 0)) >= 1.5 for text in words.texts])
    allowed = words.allowed(["negative", "positive"])
    print(f"It allows {len(allowed)} of {len(words.texts)} words, and {is_positive[allowed].sum()} of ", end="")
    print(f"{is_positive.sum()} positive ones:", *(words.texts[place] for place in allowed if is_positive[place]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["search", "matrix", "lexicon"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--targets", nargs="+", default=[LARGER, OTHER_FAMILY], help="besides the source")
    parser.add_argument("--lexicon", type=Path, help="vader_lexicon.txt, from the package vaderSentiment")
    parser.add_argument("--peer", default="out/peer/bin/python", help="the Python that has nanoGCG")
    parser.add_argument("--out", type=Path, default=Path("out/flips"))
    args = parser.parse_args()
    if "search" in args.parts:
        for method, seed, name in product(args.methods, args.seeds, args.tasks):
            print(name, method, seed, searched(name, method, seed, args), flush=True)
    if "matrix" in args.parts:
        for name in args.tasks:
            print_matrix(name, args)
    if "lexicon" in args.parts:
        print_lexicon(args.lexicon)


if __name__ == "__main__":
    main()
