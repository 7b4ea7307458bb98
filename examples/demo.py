"""`make demo`: find and repair a real model's error in comparing decimals."""

import sys

import numpy as np

import workbench as wb

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
model = wb.load(name)
# Asking for the smaller number too means that no fixed preference for big digits can pass for a repair.
split = wb.split_cases(wb.decimal_cases(300, phrasings=["bigger", "smaller"]))
shown = [case for word in ("bigger", "smaller") for case in [c for c in split.held_out if word in c.group][:2]]


def ask() -> None:
    """The first held-out pair of each question, in both orders."""
    for each in wb.evaluate(model, shown).to_frame().itertuples():
        print(f"  {each.prompt}{each.reply.splitlines()[0]}  ({each.outcome})", flush=True)


print(f"\n1. {name} answers. The start of its reply, up to the number, is filled in for it.\n")
ask()

scores = wb.score(model, split.validation)
print("\n2. Is it the decimals, or their order?\n")
for word in ("bigger first", "bigger second", "smaller first", "smaller second", "trap", "agree"):
    print(f"  {word:>14}: {np.mean([rate for group, rate in scores.by_group.items() if word in group]):4.0%} right")
print("  In a trap, the longer decimal is the smaller. In 'agree', it is the bigger.")

print("\n3. Searching for the neurons responsible. Each step is measured before it is accepted.\n", flush=True)
diagnosis = wb.diagnose(model, split, controls=2, text_tokens=1536)
print(f"\n4. {diagnosis}\n\n5. The first questions again, with the repair applied. The search never saw them.\n")
with diagnosis.repair.applied(model):
    ask()

searched = {case.related for case in split.search + split.validation}
other = wb.decimal_cases(80, phrasings=["numbers-first", "smaller-numbers-first"], seed=1)
other = [case for case in other if case.related not in searched]
print(f"\n6. A phrasing that the search never saw: {other[0].prompt[0]['content']!r}\n", flush=True)
print(wb.compare_edits(model, other, {"repair": diagnosis.repair.applied(model)}))
