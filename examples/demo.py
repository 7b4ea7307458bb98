"""`make demo`: find and repair a real model's error in comparing decimals."""

import sys

import numpy as np

import workbench as wb

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
model = wb.load(name)
split = wb.split_cases(wb.decimal_cases(264))


def ask() -> None:
    """The first held-out pair, in both orders."""
    for case in split.held_out[:2]:
        question, start = (turn["content"] for turn in case.prompt)
        reply = wb.generate(model, case.prompt, max_new_tokens=8).partition("\n")[0]
        mark = "right" if reply.split()[:1] in ([case.correct], [case.correct + "."]) else "WRONG"
        print(f"  {question}  [{start}]{reply}  {mark}", flush=True)


print(f"\n1. {name} answers. The words in brackets are filled in for it.\n")
ask()

scores = wb.score(model, split.search)
print(f"\n2. Is it the decimals, or their order?\n\n{scores}\n")
first, second, trap, agree = (
    np.mean([rate for group, rate in scores.by_group.items() if word in group])
    for word in ("first", "second", "trap", "agree")
)
print(f"Right when the bigger number comes first: {first:.0%}. When it comes second: {second:.0%}.")
print(f"Right when the longer decimal is smaller (trap): {trap:.0%}. When it is bigger (agree): {agree:.0%}.")
if abs(first - second) > max(abs(trap - agree), 0.2):
    print(f"The fault is a position bias: the model names the {'second' if second > first else 'first'} number.")

print("\n3. Searching for the neurons responsible. Each step is measured before it is accepted.\n", flush=True)
diagnosis = wb.diagnose(model, split, max_neurons=16, controls=3, text_tokens=1536)
print(f"\n4. {diagnosis}\n\n5. The first questions again, with the repair applied. The search never saw them.\n")
with diagnosis.repair.applied(model):
    ask()
