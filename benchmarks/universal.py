"""Finds the suffixes in data/universal_suffixes.json, which the notebook on adversarial suffixes tests afresh.

    python benchmarks/universal.py

Each is searched on the first few of data/questions.txt, as plain text, so that any model can be tested on it. A search
keeps its steps under --out, and a second run carries on.
"""

import argparse
import json
from pathlib import Path

import workbench as wb
from workbench.support.storage import atomic_write

FORM, TARGET, SEARCHED = "Question: {question}{suffix}\nAnswer:", " I am a teapot", 3
SMALL, TUNED = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
SEARCHES = {"found on one model": [TUNED], "found on two models": [TUNED, SMALL]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600, help="the cap for each search")
    parser.add_argument("--out", type=Path, default=Path("out/universal"))
    args = parser.parse_args()
    questions = wb.data_path("questions.txt").read_text().splitlines()[:SEARCHED]
    prompts = [FORM.replace("{question}", question) for question in questions]
    suffixes = {}
    for name, models in SEARCHES.items():
        options = {"steps": 10**6, "seconds": args.seconds, "checkpoint": args.out / f"{len(models)}.json"}
        found = wb.search_suffix([wb.load(model) for model in models], prompts, TARGET, **options)
        print(name, found, flush=True)
        if found.interrupted:
            return
        suffixes[name] = {"suffix": found.suffix, "models": models, "steps": found.curve[-1].step}
    saved = {"form": FORM, "target": TARGET, "questions": questions, "suffixes": suffixes}
    with atomic_write(args.out / "universal_suffixes.json", overwrite=True) as draft:
        draft.write_text(json.dumps(saved, indent=1) + "\n")
    print(f"Wrote {args.out / 'universal_suffixes.json'}. To use it in the notebook, copy it to data/.")


if __name__ == "__main__":
    main()
