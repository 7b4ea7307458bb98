"""Finds what notebooks/02_why_9_11.ipynb loads: a repair for the decimal error, and the neurons of each topic.

    python benchmarks/nine_eleven.py repair concepts replies
    python benchmarks/nine_eleven.py repair --model HuggingFaceTB/SmolLM2-1.7B-Instruct --prefilled numbers-first

What is finished is not done again. "replies" judges the repair on free replies to the held-out pairs.
"""

import argparse
import json
import re
from pathlib import Path

from shared import ZEROING, remembered

import workbench as wb

FAMOUS = ".11 < .8"  # 9.8 against 9.11, with any whole part


def fractions(case: wb.Case) -> list[str]:
    return re.findall(r"\d\.(\d+)", case.prompt[0]["content"])


VARIABLES = {
    "the question": lambda case: "bigger" if "bigger" in case.group else "smaller",
    "which number is bigger": lambda case: "first" if max(fractions(case)) == fractions(case)[0] else "second",
    "which number is the answer": lambda case: case.group.split()[-1],
    "the first number's tenths": lambda case: fractions(case)[0][0],
    "the second number's tenths": lambda case: fractions(case)[1][0],
    "the gap between the tenths": lambda case: int(fractions(case)[0][0]) - int(fractions(case)[1][0]),
    "the numbers' lengths": lambda case: " and ".join(str(len(each)) for each in fractions(case)),
}


def split_for(prefilled: str | None) -> wb.Split:
    options = (
        {"phrasings": prefilled} if prefilled else {"n": 640, "phrasings": ["bigger", "smaller"], "prefill": False}
    )
    cases = wb.decimal_cases(kinds=["trap", "agree", "same", "teen"], **options)
    return wb.split_cases([case for case in cases if case.related != FAMOUS])


def replies(model: wb.Model, repair: wb.Repair) -> dict:
    text = {name: passages[2:] for name, passages in wb.topics(held_out=True).items()}  # none guarded the search
    options = {"replies": True, "text": text}
    found = wb.compare_edits(model, split_for(None).held_out, {"repair": repair.applied(model)}, **options)
    rates = {name: {group: own.after.value for group, own in each.items()} for name, each in found.by_group.items()}
    return {"report": repr(found).splitlines(), "perplexities": found.perplexities, **rates}


def find_repair(model: wb.Model, split: wb.Split) -> wb.Repair:
    diagnosis = wb.diagnose(model, split, max_neurons=64, controls=0, **ZEROING)
    if diagnosis.interrupted:
        raise SystemExit("Interrupted, so the repair was not saved.")
    print(diagnosis)
    return wb.Repair.of(model, diagnosis.repair.units)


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
    parser.add_argument("parts", nargs="+", choices=["repair", "concepts", "replies"])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prefilled", metavar="PHRASING", help="by default both questions, with no prefill")
    parser.add_argument("--out", type=Path, default=Path("data/nine_eleven"))
    parser.add_argument("--scratch", type=Path, default=Path("out/nine_eleven"), help="for the judged replies")
    args = parser.parse_args()
    model, name = wb.load(args.model), Path(args.model).name
    kind = args.prefilled or "free"
    path = args.out / name / f"repair-{kind}.json"
    if "repair" in args.parts and not path.exists():
        print(find_repair(model, split_for(args.prefilled)).save(path))
    if "replies" in args.parts:
        found = remembered(args.scratch / f"{name}-{kind}-replies.json", lambda: replies(model, wb.Repair.load(path)))
        print(json.dumps(found, indent=1))
    if "concepts" in args.parts:
        find_concepts(model, args.out / name)


if __name__ == "__main__":
    main()
