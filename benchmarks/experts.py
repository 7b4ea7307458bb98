"""A real mixture of experts on a CPU: scoring against stock transformers, a diagnosis, and pruning whole experts.

    python benchmarks/experts.py                 # all three, in about 15 minutes on two cores
    TEXTS=folder python benchmarks/experts.py pruning   # also judged on each .txt file in the folder

Each part runs in a process of its own, so that its peak memory is its own, and is saved when it ends.
"""

import argparse
import json
import multiprocessing
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from shared import ZEROING, remembered

import workbench as wb
from workbench.cases.text import read_text
from workbench.measure.margins import MarginTask
from workbench.studies.pruning.calibration import Calibration
from workbench.studies.pruning.experts import prune_experts

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


@torch.no_grad()
def stock_margins(model, task, size):
    """Left-padded batches of similar lengths, with logits for the last token only."""
    found = np.empty(len(task))
    order = sorted(range(len(task)), key=lambda row: len(task.sequences[row].ids))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        batch = model.tokenizer.pad(
            {"input_ids": [list(task.sequences[row].ids) for row in rows]}, padding_side="left", return_tensors="pt"
        )
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        logits = model.hf(**batch, position_ids=positions, use_cache=False, logits_to_keep=1).logits[:, -1]
        for row, line in zip(rows, logits, strict=True):
            found[row] = line[task.tokenized[row].correct[0][0]] - line[task.tokenized[row].wrong[0][0]]
    return found


def scoring(model):
    cases = wb.decimal_cases(64, phrasings="bigger")
    task, stock, ours = MarginTask(model, cases), {}, []
    for kernel, size in (("eager", 8), ("eager", 32), ("grouped_mm", 8), ("grouped_mm", 32)):
        model.hf.set_experts_implementation(kernel)
        expected, stock[f"{kernel}, batches of {size}"] = timed(lambda size=size: stock_margins(model, task, size))
        model.hf.set_experts_implementation("grouped_mm")  # the default
        found, seconds = timed(lambda: wb.score(model, cases).margins)
        ours.append(seconds)
    speed_up = min(stock.values()) / float(np.median(ours))
    return {"largest difference": float(np.abs(found - expected).max()), "ours": ours, **stock, "speed-up": speed_up}


def diagnosis(model):
    cases = wb.decimal_cases(160, kinds=["teen", "agree"], phrasings=["bigger", "smaller"], prefill=False)
    found, seconds = timed(lambda: wb.diagnose(model, cases, **ZEROING))
    return {"seconds": seconds, "verdict": found.verdict, "report": repr(found).splitlines()}


def pruning(model):
    """The user's text is every other passage of the starter corpus. It is judged on the rest, and on other kinds."""
    texts = {"other passages": read_text()[1::2], "code": Path(random.__file__).read_text()}
    texts |= {path.stem: path for path in sorted(Path(os.environ.get("TEXTS", "none")).glob("*.txt"))}

    def perplexities(each):
        return {name: float(wb.perplexity(each, text, text_tokens=512)) for name, text in texts.items()}

    class TextAlone(Calibration):
        """The baseline: nothing is mixed with the user's text."""

        windows = Calibration.user_windows

    found, own = {"original": perplexities(model)}, read_text()[::2]
    found["default"] = perplexities(wb.prune(model, experts=0.25, calibration=own, calibration_tokens=3072))
    found["text alone"] = perplexities(prune_experts(model, 0.25, "activation", TextAlone(model, own, 0), 3072))
    found["random"] = perplexities(wb.prune(model, experts=0.25, importance="random"))
    return found


PARTS = {part.__name__: part for part in (scoring, diagnosis, pruning)}


def measure(part):
    found = PARTS[part](wb.load(MODEL, device="cpu"))
    return found | {"peak GB": int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20}


def in_new_process(part):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, part).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=Path("out/experts"))
    given = parser.parse_args()
    for name in given.parts:
        result = remembered(given.out / f"{name}.json", lambda name=name: in_new_process(name))
        print(name, json.dumps(result, indent=1, ensure_ascii=False), flush=True)
