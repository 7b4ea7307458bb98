"""The instruments against TransformerLens, circuits on public tasks, the cost of edge scores, and explanations.

    python benchmarks/circuits.py --data FOLDER                      # all parts but speed
    python benchmarks/circuits.py speed --data FOLDER --peer peer/bin/python

FOLDER holds agreement-pairs.json (`nounpp_train` of Marks et al., 2024), and greater-than.csv and ioi.csv (Hanna et
al., 2024). Each part is saved when it ends. Run "speed" on an idle machine; see circuitkit_peer.py for its peer.
"""

import argparse
import json
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from nine_eleven import VARIABLES
from shared import ZEROING, peak_megabytes, remembered

import workbench as wb
from workbench.measure.margins import MarginTask
from workbench.studies.circuits.masks import Contrast, EdgeMask
from workbench.studies.circuits.search import mean_scores

GPT2 = "openai-community/gpt2"
SEARCHED, HELD_OUT = 128, 128  # cases of each public task


def agreement(data):
    columns = {"prompt": "clean_prefix", "counterfactual": "patch_prefix", "correct": "clean_answer"}
    return wb.read_cases(data / "agreement-pairs.json", columns=columns | {"wrong": "patch_answer", "group": "case"})


def greater_than(data):
    rows = pd.read_csv(data / "greater-than.csv").query("label < 99").itertuples()
    return [
        wb.Case(row.clean, f"{row.label + 1:02}", f"{row.label:02}", counterfactual=row.corrupted, verbatim=True)
        for row in rows
    ]


def ioi(data):
    """The subject is the name that comes twice. The counterfactual has a third name in its second place."""
    cases = []
    for row in pd.read_csv(data / "ioi.csv").itertuples():
        words = zip(*(re.findall(r"\w+", text) for text in (row.clean, row.corrupted_hard)), strict=True)
        subject, other = next(pair for pair in words if pair[0] != pair[1])
        cases.append(wb.Case(row.clean, other, subject, counterfactual=row.corrupted))
    return cases


def sample(model, cases):
    """The ranking's settings were chosen on the search and validation cases. Pairs of unequal length are left out."""
    search, validation, held_out = (
        [case for case in part if model.tokenize(case.prompt).shape == model.tokenize(case.counterfactual).shape]
        for part in wb.split_cases(cases[:600])
    )
    return wb.Split(search[: SEARCHED - 32], validation[:32], held_out[:HELD_OUT])


def summary(model, split, **options):
    start = time.perf_counter()
    found = wb.circuit(model, split, **options)
    means = {name: getattr(found, name).mean() for name in ("full", "empty", "alone")}
    return {"seconds": time.perf_counter() - start, **means, "curve": found.to_frame().round(3).to_dict("records")}


def instruments(args):
    model = wb.load(GPT2)
    cases, bridge = sample(model, ioi(args.data)).held_out[:16], wb.load(GPT2).to_transformer_lens()
    bridge.enable_compatibility_mode(disable_warnings=True, fold_value_biases=False)
    gaps = {"lens": 0.0, "patterns": 0.0, "direct effects": 0.0}
    for case in cases:
        answers = [model.tokenizer.encode(f" {name}")[0] for name in (case.correct, case.wrong)]
        with torch.no_grad():
            cache = bridge.run_with_cache(model.tokenize(case.prompt))[1]
            streams = torch.cat([cache["resid_post", layer] for layer in range(12)])
            logits = bridge.unembed(bridge.ln_final(streams))[..., answers]
            heads = cache.logit_attrs(cache.stack_head_results(pos_slice=-1), *answers, pos_slice=-1).reshape(12, 12)
        for name, ours, theirs in (
            ("lens", wb.lens(model, case).token_margins[0], logits[..., 0] - logits[..., 1]),
            ("patterns", wb.attention(model, case).patterns, torch.cat([cache["pattern", at] for at in range(12)])),
            ("direct effects", wb.direct_effects(model, case).heads, heads),
        ):
            gaps[name] = max(gaps[name], float(np.abs(ours - theirs.numpy()).max()))
    direct = wb.direct_effects(model, sample(model, ioi(args.data)).held_out)
    leaders = {str(head): direct[head] for head in direct.top(5, sign="positive")}
    return {"largest differences": gaps, "leaders": leaders, "largest remainder": np.abs(direct.remainders).max()}


def neurons(args):
    model = wb.load(GPT2)
    split = sample(model, agreement(args.data))
    return {f"steps={steps}": summary(model, split, units="neurons", size=128, steps=steps) for steps in (0, STEPS)}


def years(args):
    model = wb.load(GPT2)
    tokens = [model.tokenizer.encode(f"{year:02}")[0] for year in range(100)]

    def difference(logits, case):
        """The probability of later years, less that of the others."""
        chances, start = logits.softmax(0)[tokens], int(case.correct)
        return chances[start:].sum() - chances[:start].sum()

    split, options = sample(model, greater_than(args.data)), {"units": "edges", "metric": difference}
    return {
        "EAP-IG": summary(model, split, size=200, steps=0, **options),
        "learned": summary(model, split, size=140, **options),
    }


def names(args):
    model = wb.load(GPT2)
    split = sample(model, ioi(args.data))
    split = split._replace(held_out=split.held_out[:64])
    return {"EAP-IG": summary(model, split, units="edges", size=400, steps=0)}


def edge_scores(data, count):
    model = wb.load(GPT2)
    cases, start = greater_than(Path(data))[: int(count)], time.perf_counter()
    masked, contrast = EdgeMask(model), Contrast(MarginTask(model, cases))
    contrast.prepare(masked.sites, [])
    return mean_scores(masked, contrast), time.perf_counter() - start, masked, contrast.task


def speed(args):
    scores, seconds, masked, task = edge_scores(args.data, 32)
    rows = [
        (case.prompt, case.counterfactual, (tokens.correct[0][0], tokens.wrong[0][0]))
        for case, tokens in zip(task.cases, task.tokenized, strict=True)
    ]
    (args.out / "peer-cases.json").write_text(json.dumps(rows))
    script = Path(__file__).with_name("circuitkit_peer.py")
    subprocess.run([args.peer, script, args.out / "peer-cases.json", args.out / "peer.json"], check=True)
    peer, seconds = json.loads((args.out / "peer.json").read_text()), [seconds, edge_scores(args.data, 32)[1]]

    def named(part):
        return re.sub(r"L(\d+)\.MLP", r"m\1", re.sub(r"L(\d+)\.H", r"a\1.h", str(part))).replace("embedding", "input")

    edges = map(masked.edge, range(len(masked)))
    theirs = [
        peer["scores"][f"{named(one)}->{named(two.parts[0])}{f'<{two.via}>' * bool(two.via)}"] for one, two in edges
    ]
    script = (
        f"import sys; sys.path[:0] = [{str(script.parent)!r}]; import circuits; circuits.edge_scores(*sys.argv[1:])"
    )
    return {
        "our seconds, before and after the peer": seconds,
        "its seconds, by batch size": peer["seconds"],
        "correlation of the scores": abs(np.corrcoef(scores, theirs)[0, 1]),  # it counts a removal, so its sign differs
        "our peak MiB, by cases": {count: peak_megabytes(script, args.data, count) for count in (32, 160)},
    }


def demo(args):
    """The repair of `make demo`, explained on other pairs of fractions than those that its search saw."""
    model, split = (
        wb.load("HuggingFaceTB/SmolLM2-360M-Instruct"),
        wb.split_cases(wb.decimal_cases(300, phrasings=["bigger", "smaller"])),
    )
    if not (path := args.out / "demo-repair.json").exists():
        wb.diagnose(model, split, controls=0, text_tokens=1536, **ZEROING).repair.save(path)
    units = wb.Repair.load(path).neurons
    found = wb.explain(model, split, units, variables=VARIABLES)
    frame = found.to_frame()
    counts = {"holds": frame["holds"], "R² of 0.5 or more": frame["score"] >= 0.5, "explained": frame["explained"]}
    counts["moves the answer as predicted, by any amount"] = frame["p_value"] < 0.01
    return {
        "units": len(units),
        **{name: int(own.sum()) for name, own in counts.items()},
        "each": list(map(repr, found)),
    }


STEPS = wb.circuit.__kwdefaults__["steps"]
PARTS = {part.__name__: part for part in (instruments, neurons, years, names, demo, speed)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS)[:-1], help=", ".join(PARTS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer", help="a Python that has circuitkit")
    parser.add_argument("--out", type=Path, default=Path("out/circuits"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.parts:
        result = remembered(given.out / f"{name}.json", lambda name=name: PARTS[name](given))
        print(name, json.dumps(result, indent=1, ensure_ascii=False), flush=True)
