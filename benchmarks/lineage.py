"""Do the independence tests find known relatives, and leave strangers alone?

    python benchmarks/lineage.py

Every relation here is known beforehand: from the models' cards, or because this script made the copy. Finished runs
are kept, so the script can resume. Run the "speed" part on an idle machine.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lineage_calibration import calibration
from shared import remembered

import workbench as wb
from workbench.cases.text import read_text
from workbench.studies.lineage.sources import ComparedModel

GPT2, DISTIL, PYTHIA = "openai-community/gpt2", "distilbert/distilgpt2", "EleutherAI/pythia-160m"
SMOL, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
REAL = [GPT2, DISTIL, "EleutherAI/pythia-70m", PYTHIA, SMOL, INSTRUCT, "HuggingFaceTB/SmolLM2-360M-Instruct", LARGE]
THREE = ["weights", "activations", "robust"]
PARTS = ("speed", "pairs", "pruned", "camouflage", "calibration", "all")

# A process of its own, so that the time includes the imports and the peak is this call's alone.
ALONE = """
import json, re, sys, workbench as wb
found = wb.independence(sys.argv[1], sys.argv[2], blocks=sys.argv[3])
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e9
print(json.dumps({"log10 p": found.log10_p, "matches": len(found.matches), "peak GB": peak}))
"""

Row = dict[str, Any]


def alone(a: str, b: str, blocks: str) -> Row:
    ComparedModel(a), ComparedModel(b)  # downloads are not timed
    start = time.perf_counter()
    found: Row = json.loads(subprocess.check_output([sys.executable, "-c", ALONE, a, b, blocks]))
    return found | {"seconds": time.perf_counter() - start}


def summary(found: wb.Independence) -> Row:
    row: Row = {"related": found.related} | {name: test.log10_p for name, test in found.tests.items()}
    diagonal = found.matches and all(a == b for a, b in found.matches)
    return row | {"matches": f"{len(found.matches)} at the same position" if diagonal else str(found.matches)}


def pruned(name: str, hidden: bool = False, **shares: float) -> Row:
    parent = wb.load(name)
    child = wb.prune(parent, calibration=read_text(), calibration_tokens=4096, **shares)
    truth = child.report.kept
    found = wb.independence(parent, wb.camouflage(child) if hidden else child)
    expected = [(layer, place) for place, layer in enumerate(truth.layers)]
    row = {"test": found.test, "log10 p": found.log10_p, "blocks": len(expected)}
    row |= {"found": len({*found.matches} & {*expected}), "false": len({*found.matches} - {*expected})}
    if found.kept:
        pairs = zip(found.kept, (truth.neurons[place] for _, place in found.matches), strict=True)
        row["neurons right"] = float(np.mean([len({*kept} & {*true}) / len(true) for kept, true in pairs]))
    return row


@torch.no_grad()
def camouflaged(parent: str, relative: str) -> Row:
    original = wb.load(relative)
    copy, ids = wb.camouflage(original), original.tokenize("The workbench stood by the window, covered in tools.")
    change = (copy.hf(ids).logits.log_softmax(2) - original.hf(ids).logits.log_softmax(2)).abs().max()
    return {"largest change in log p": float(change)} | summary(wb.independence(parent, copy))


def all_pairs(models: list[str]) -> Row:
    """One run, as each model's activations serve all of its pairs. It resumes only as a whole."""
    found = wb.kinship(models)
    if found.interrupted:
        raise KeyboardInterrupt
    print(found)
    return {" / ".join(map(short, pair)): summary(found[pair]) for pair in combinations(models, 2)}


def short(name: str) -> str:
    return name.rpartition("/")[2]


RUNS: dict[str, dict[str, Callable[[], Row]]] = {
    "speed": {
        "135M and Instruct, same": partial(alone, SMOL, INSTRUCT, "same"),
        "135M and Instruct, all": partial(alone, SMOL, INSTRUCT, "all"),
        "1.7B and itself, all": partial(alone, LARGE, LARGE, "all"),
    },
    "pairs": {
        "gpt2 and distilgpt2": lambda: summary(wb.independence(GPT2, DISTIL, tests=THREE)),
        "gpt2 and pythia-160m": lambda: summary(wb.independence(GPT2, PYTHIA, tests=[*THREE, "permutation"])),
    },
    "pruned": {
        "135M, a fifth of the layers": partial(pruned, SMOL, layers=0.2),
        "135M, a quarter of the neurons": partial(pruned, SMOL, mlp=0.25),
        "135M, those and channels": partial(pruned, SMOL, layers=0.2, mlp=0.25, channels=0.125),
        "135M, layers and neurons, camouflaged": partial(pruned, SMOL, hidden=True, layers=0.2, mlp=0.25),
    },
    "camouflage": {
        "135M and Instruct": partial(camouflaged, SMOL, INSTRUCT),
        "gpt2 and distilgpt2": partial(camouflaged, GPT2, DISTIL),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("out/lineage"), help="finished runs are kept here")
    args = parser.parse_args()
    for part in args.parts:
        if part == "calibration":
            frame = calibration(args.out / part)
        else:
            if part == "all":
                rows = remembered(args.out / "all.json", partial(all_pairs, REAL))
            else:
                rows = {name: remembered(args.out / part / f"{name}.json", run) for name, run in RUNS[part].items()}
            frame = pd.DataFrame.from_dict(rows, orient="index")
        print(f"\n{part}\n{frame.to_string(float_format='{:,.4g}'.format)}", flush=True)


if __name__ == "__main__":
    main()
