"""`make demo`: from one wrong reply about decimals to a tested repair."""

import sys

import workbench as wb

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
model = wb.load(name)
question = wb.chat("Which is bigger, 7.9 or 7.23?", prefill="The bigger number is")


def ask() -> str:
    reply = wb.generate(model, question, max_new_tokens=6).partition("\n")[0]
    return f"  {question[0]['content']} → {question[1]['content']}{reply}"


print(f"\n1. {name} answers. The start of its reply, up to the number, is filled in for it.\n\n{ask()}")

# Asking for the smaller number too means that no fixed preference for big digits can pass for a repair.
cases = [case for case in wb.decimal_cases(200) if case.related != ".23 < .9"]
print(f"\n2. Looking for a repair on {len(cases)} other such questions. Each step is measured first.\n", flush=True)
diagnosis = wb.diagnose(model, cases, controls=2, text_tokens=1024)
print(f"\n3. {diagnosis}")
with diagnosis.repair.applied(model):
    print(f"\n4. The first question again, with the repair applied. The search never saw it.\n\n{ask()}")

searched = {case.related for case in diagnosis.split.search + diagnosis.split.validation}
other = wb.decimal_cases(60, phrasings=["numbers-first", "smaller-numbers-first"], seed=1)
other = [case for case in other if case.related not in searched]
print(f"\n5. A phrasing that the search never saw: {other[0].prompt[0]['content']!r}\n", flush=True)
print(wb.compare_edits(model, other, {"repair": diagnosis.repair.applied(model)}))
