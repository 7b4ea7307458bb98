"""Do heads, or scales other than zero, help the search?

    python benchmarks/search_options.py --blimp distractor_agreement_relative_clause.jsonl

Each task is diagnosed with at most eight units, since a small repair is where a better choice of units shows.
"""

import argparse
from functools import lru_cache, partial
from pathlib import Path

import pandas as pd
from shared import BLIMP_COLUMNS, ZEROING, remembered

import workbench as wb

OPTIONS = {"neurons, zeroed": {}, "with heads": {"heads": True}, "with scales 2 and 3": {"scales": (0, 2, 3)}}
load = lru_cache(1)(wb.load)


def run(name: str, cases: list[wb.Case], options: dict) -> dict:
    found = wb.diagnose(load(name), cases, max_neurons=8, text_tokens=768, controls=0, **options, **ZEROING)
    return {
        "before": found.overall.before.value,
        "after": str(found.overall.after),
        "perplexity rise": round(found.perplexity_rise, 4),
        "heads": len(found.repair.heads),
        "amplified": sum(map(bool, found.repair.scales)),
        "verdict": found.verdict,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blimp", type=Path, help="BLiMP's distractor_agreement_relative_clause, as JSON Lines")
    parser.add_argument("--out", type=Path, default=Path("out/search_options"))
    args = parser.parse_args()
    tasks = {"negation": ("HuggingFaceTB/SmolLM2-135M", wb.read_cases(wb.data_path("negation.csv")))}
    if args.blimp:
        tasks["agreement"] = "distilbert/distilgpt2", wb.read_cases(args.blimp, columns=BLIMP_COLUMNS)
    for task, given in tasks.items():
        rows = {
            name: remembered(args.out / task / f"{name}.json", partial(run, *given, own))
            for name, own in OPTIONS.items()
        }
        print(f"{task}, {given[0]}\n{pd.DataFrame(rows).T.to_string()}", flush=True)


if __name__ == "__main__":
    main()
