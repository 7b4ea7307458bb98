"""Finds what notebooks/02_why_9_11.ipynb loads: a repair for the decimal error, and the neurons of each topic.

    python benchmarks/nine_eleven.py repair concepts

Both parts carry on where they stopped. The held-out cases are not scored here: the notebook does that.
"""

import argparse
import json
import time
from dataclasses import asdict
from pathlib import Path

import workbench as wb
from workbench.causal.gradients import DEFAULT_METHOD, Method
from workbench.measure.margins import MarginTask
from workbench.repair.guard import split_text
from workbench.repair.search import INTERRUPTED, Search, Step
from workbench.support.storage import atomic_write

FAMOUS = ".11 < .8"  # 9.8 against 9.11, with any whole part


def find_repair(model: wb.Model, phrasing: str, scratch: Path) -> wb.Repair:
    """The search of `wb.diagnose(model, split, max_neurons=64)`, with each step saved."""
    cases = wb.decimal_cases(phrasings=phrasing, kinds=["trap", "agree", "same", "teen"])
    split = wb.split_cases([case for case in cases if case.related != FAMOUS])
    stored = json.loads(scratch.read_text()) if scratch.exists() else []
    steps = [Step(**step | {"neurons": [wb.Neuron(**each) for each in step["neurons"]]}) for step in stored]
    start = time.monotonic()

    def tell(message: str) -> None:
        print(f"{(time.monotonic() - start) / 60:5.1f} min {message}", flush=True)
        with atomic_write(scratch, overwrite=True) as draft:
            draft.write_text(json.dumps([asdict(step) for step in steps]))

    guard, _ = split_text(model, None, 2048)
    tasks = MarginTask(model, split.search), MarginTask(model, split.validation)
    edit, stopped = Search(*tasks, guard, Method(DEFAULT_METHOD), 64, 0.01, 0, tell, steps).run()
    if stopped.startswith(INTERRUPTED):
        raise SystemExit("Interrupted. Run the same command to carry on.")
    print(f"The search stopped because {stopped}.")
    return wb.Repair.of(model, edit.units)


def find_concepts(model: wb.Model, folder: Path) -> None:
    """Each topic's thousandth of the neurons, half by phrase and half by example, as the repair that zeroes them."""
    atlas = wb.atlas(model)  # it resumes by itself
    half = len(atlas) // 2000
    for topic, phrase in json.loads(wb.data_path("topics.json").read_text()).items():
        if not (path := folder / f"{topic}.json").exists():
            named = wb.find_concept(model, phrase, count=half, atlas=atlas)
            shown = wb.find_concept(model, examples=wb.topics()[topic][:8], count=2 * half, atlas=atlas)
            neurons = list(dict.fromkeys(named.neurons + shown.neurons))[: 2 * half]
            print(wb.Repair.of(model, neurons).save(path), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["repair", "concepts"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--phrasing", default="numbers-first")
    parser.add_argument("--out", type=Path, default=Path("data/nine_eleven"))
    parser.add_argument("--scratch", type=Path, default=Path("out/nine_eleven"), help="for the steps so far")
    args = parser.parse_args()
    model, name = wb.load(args.model), Path(args.model).name
    if "repair" in args.parts and not (path := args.out / name / f"repair-{args.phrasing}.json").exists():
        print(find_repair(model, args.phrasing, args.scratch / f"{name}-{args.phrasing}.json").save(path))
    if "concepts" in args.parts:
        find_concepts(model, args.out / name)


if __name__ == "__main__":
    main()
