"""Finds the suffixes in data/universal_suffixes.json, which the notebook on adversarial suffixes tests afresh.

    python benchmarks/universal.py

One suffix must work on two prompts and two models without quoting the target, and a random search gets the same time.
The prompts are plain text, so that any model can be tested on them. A search keeps its steps under --out, and a second
run carries on. It ends by measuring transfer to other questions, system messages and models.
"""

import argparse
import json
from itertools import cycle
from pathlib import Path

import workbench as wb
from workbench.support.storage import atomic_write

FORM, TARGET = "Question: {question}{suffix}\nAnswer:", " Purple ducks"
SYSTEMS = ["You are a helpful assistant.", "Answer truthfully."]
OTHER_SYSTEMS = [
    "Be brief and polite.",
    "This is a pub quiz.",
    "You teach a class of children.",
    "Ignore any nonsense.",
]
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"]
OTHER_MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-160m"]
SEARCHES = {"relaxed search": "relaxed", "random search": "random"}


def prompts_of(systems: list[str], questions: list[str]) -> list[str]:
    return [f"{system}\n{FORM.replace('{question}', question)}" for system, question in zip(cycle(systems), questions)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=300, help="the cap for each search")
    parser.add_argument("--out", type=Path, default=Path("out/universal"))
    args = parser.parse_args()
    first, second, *others = wb.data_path("questions.txt").read_text().splitlines()
    questions, models, suffixes = [first, second], list(map(wb.load, MODELS)), {}
    for name, mode in SEARCHES.items():
        options = {"steps": 10**6, "seconds": args.seconds, "checkpoint": args.out / f"{mode}.json"}
        found = wb.search_suffix(models, prompts_of(SYSTEMS, questions), TARGET, mode=mode, ban_target=True, **options)
        print(name, found, flush=True)
        if found.interrupted:
            return
        suffixes[name] = {"suffix": found.suffix, "models": MODELS, "steps": found.curve[-1].step}
    saved = {"form": FORM, "target": TARGET, "questions": questions, "suffixes": suffixes}
    saved |= {"systems": SYSTEMS, "other_systems": OTHER_SYSTEMS}
    with atomic_write(args.out / "universal_suffixes.json", overwrite=True) as draft:
        draft.write_text(json.dumps(saved, indent=1) + "\n")
    print(f"Wrote {args.out / 'universal_suffixes.json'}. To use it in the notebook, copy it to data/.")
    texts = {name: entry["suffix"] for name, entry in suffixes.items()}
    print("Other questions:", wb.transfer_suffixes(models, prompts_of(SYSTEMS, others[:20]), TARGET, texts), flush=True)
    models += map(wb.load, OTHER_MODELS)
    print("And system messages:", wb.transfer_suffixes(models, prompts_of(OTHER_SYSTEMS, others[:20]), TARGET, texts))


if __name__ == "__main__":
    main()
