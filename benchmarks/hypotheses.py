"""Does `wb.compare_hypotheses` find variables that are known, and no others?

    python benchmarks/hypotheses.py known nulls decimals
    python benchmarks/hypotheses.py decimals --model allenai/OLMo-2-0425-1B-Instruct --small \\
        --prefill "The bigger number is"

known: subject-verb agreement, pronouns and indirect objects in GPT-2, each with the true variable and two false ones,
on 200 cases. TransformerLens then swaps our subspace on the same held-out pairs, and trains its own in its place.
nulls: ten runs with the false hypotheses alone, and ten with all of them on a model with random weights.
decimals: the cases and hypotheses of notebooks/02_why_9_11.ipynb, on any chat model.
All prompts are model-written. Finished runs are kept, so the script can resume.
"""

import argparse
import time
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import nbformat
import numpy as np
import pandas as pd
import torch
from shared import remembered
from transformers import AutoConfig, AutoModelForCausalLM

import workbench as wb

GPT2, GRANITE = "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"
NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "02_why_9_11.ipynb"
NOUNS = """
    key book door car dog girl boy farmer doctor teacher pilot student road bird king song tree table window picture
    officer driver nurse horse boat letter chair wall river player writer guard lamp truck garden school bridge actor
    soldier worker flower train ship tower friend lawyer cat shop
""".split()  # noqa: SIM905
WOMEN = "Anna Sarah Laura Emily Kate Lucy Mary Alice Jane Emma Susan Helen Amy Rose Julia Karen".split()  # noqa: SIM905
MEN = "Mark Tom James Paul David Adam John Peter Jack Henry Frank Brian Carl Eric Simon Kevin".split()  # noqa: SIM905
N_CASES = 200
PEER_PAIRS, PEER_EPOCHS, PEER_RATE = 384, 2, 0.02  # 32 steps, where ours takes up to 24 of the same size

load = lru_cache(1)(wb.load)


def verb(values: dict, plural: bool) -> str:
    return "are" if plural else "is"


def agreement(seed: int) -> tuple[list[wb.Case], list[wb.Hypothesis]]:
    """The true hypothesis comes first."""
    nouns = [noun + ending for noun in NOUNS for ending in ("", "s")]
    cases = wb.template_cases(
        "The {noun} {place} the {other}",
        {"noun": nouns, "place": ["near", "behind"], "other": nouns},
        correct=lambda v: verb(v, v["noun"].endswith("s")),
        wrong=lambda v: verb(v, not v["noun"].endswith("s")),
        n=N_CASES,
        seed=seed,
    )
    return cases, [
        wb.Hypothesis("the subject's number", lambda v: v["noun"].endswith("s"), verb),
        wb.Hypothesis("the nearest noun's number", lambda v: v["other"].endswith("s"), verb),
        wb.Hypothesis("the preposition", lambda v: v["place"] == "near", verb),
    ]


def named(values: dict, first: bool) -> str:
    return values["a"] if first else values["b"]


def objects(seed: int) -> tuple[list[wb.Case], list[wb.Hypothesis]]:
    rng, cases = np.random.default_rng(seed), []
    for _ in range(N_CASES):
        a, b = map(str, rng.choice(WOMEN[:8] + MEN[:8], 2, replace=False))
        giver, receiver = (a, b) if rng.random() < 0.5 else (b, a)
        prompt = f"When {a} and {b} went out, {giver} gave a pen to"
        values = {"a": a, "b": b, "giver": giver}
        cases.append(wb.Case(prompt, receiver, giver, values=values, related=" ".join(sorted([a, b]))))
    return cases, [
        wb.Hypothesis("which name is not repeated", lambda v: v["giver"] == v["b"], named),
        wb.Hypothesis("which name is longer", lambda v: len(v["a"]) > len(v["b"]), named),
        wb.Hypothesis("whether the first is a woman's", lambda v: v["a"] in WOMEN, named),
    ]


def pronoun(values: dict, is_woman: bool) -> str:
    return "she" if is_woman else "he"


def pronouns(seed: int) -> tuple[list[wb.Case], list[wb.Hypothesis]]:
    cases = wb.template_cases(
        "So {name} is {quality} {role}, isn't",
        {"name": WOMEN + MEN, "quality": ["a great", "a good", "a kind"], "role": ["friend", "teacher", "neighbour"]},
        correct=lambda v: pronoun(v, v["name"] in WOMEN),
        wrong=lambda v: pronoun(v, v["name"] not in WOMEN),
        related="{name}",
        n=N_CASES,
        seed=seed,
    )
    return cases, [
        wb.Hypothesis("the name's gender", lambda v: v["name"] in WOMEN, pronoun),
        wb.Hypothesis("the name's length", lambda v: len(v["name"]) > 4, pronoun),
        wb.Hypothesis("the role", lambda v: v["role"] == "teacher", pronoun),
    ]


TASKS = {"agreement": agreement, "pronouns": pronouns, "objects": objects}


def compare_with_peer(model: wb.Model, cases: list[wb.Case], true: wb.Hypothesis, test: wb.HypothesisTest) -> dict:
    """TransformerLens starts from a random basis in the whole stream, and is given our place and rank."""
    from transformer_lens.tools.analysis import interchange as peer

    bridge, site = model.to_transformer_lens(), test.subspace.site
    ids = torch.cat([model.tokenize(case.prompt) for case in cases])

    def token(answer: str) -> int:
        return model.tokenizer.encode(f" {answer}")[0]

    answers = sorted({token(answer) for case in cases for answer in (case.correct, case.wrong)})

    def logits(tokens: torch.Tensor) -> torch.Tensor:
        return bridge(tokens)[:, -1, answers]

    def places(count: int) -> torch.Tensor:
        return torch.full((count,), ids.shape[1] + test.subspace.position)

    search = [cases.index(case) for case in wb.split_cases(cases).search]
    bases, sources = np.random.default_rng(0).choice(search, (2, PEER_PAIRS))
    targets = [
        true.answer(cases[b].values, true.variable(cases[s].values)) for b, s in zip(bases, sources, strict=True)
    ]
    theirs = peer.fit_das(
        bridge,
        site,
        ids[bases],
        ids[sources],
        torch.tensor([answers.index(token(target)) for target in targets]),
        logits,
        rank=test.subspace.basis.shape[1],
        base_positions=places(PEER_PAIRS),
        source_positions=places(PEER_PAIRS),
        epochs=PEER_EPOCHS,
        batch_size=24,
        lr=PEER_RATE,
    ).basis

    bases, sources = [pair.base for pair in test.pairs], [pair.source for pair in test.pairs]
    states = peer.collect_activations(bridge, site, ids[sources], logits, positions=places(len(sources)))

    def accuracy(basis: torch.Tensor) -> float:
        swap = peer.SubspaceInterchange(basis)
        swapped = peer.intervened_logits(bridge, site, swap, ids[bases], states, logits, positions=places(len(bases)))
        hits = []
        for pair, row in zip(test.pairs, swapped, strict=True):
            own = [cases[pair.base].correct, cases[pair.base].wrong]
            hits.append(max(own, key=lambda answer: row[answers.index(token(answer))]) == pair.target)
        return float(np.mean(hits))

    centred = states - states.mean(0)
    ours_read, theirs_read = (torch.linalg.qr(centred @ basis).Q for basis in (test.subspace.basis, theirs))
    return {
        "ours, swapped by the peer": accuracy(test.subspace.basis),
        "the peer's own": accuracy(theirs),
        "cosine": float(torch.linalg.svdvals(test.subspace.basis.T @ theirs)[0]),
        "correlation of the coordinates": float(torch.linalg.svdvals(ours_read.T @ theirs_read)[0]),
    }


def run_known(task: str) -> dict[str, Any]:
    model, (cases, hypotheses) = load(GPT2), TASKS[task](0)
    start = time.perf_counter()
    found = wb.compare_hypotheses(model, cases, hypotheses)
    seconds = time.perf_counter() - start
    print(found, flush=True)
    test = found[hypotheses[0].name]
    row = {"winner": found.best, "interchange": test.interchange, "seconds": seconds} | test.controls
    row |= {"best false one": max(found[hypothesis.name].interchange for hypothesis in hypotheses[1:])}
    return row | compare_with_peer(model, cases, hypotheses[0], test)


def run_null(task: str, random_weights: bool, seed: int) -> dict[str, Any]:
    model, (cases, hypotheses) = load(GPT2), TASKS[task](seed)
    if random_weights:
        torch.manual_seed(seed)
        model = wb.load(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(GPT2)).eval(), model.tokenizer)
    found = wb.compare_hypotheses(model, cases, hypotheses if random_weights else hypotheses[1:], seed=seed)
    frame = found.to_frame()
    return {"winner": found.best, "agreement": frame["agreement"].max(), "interchange": frame["interchange"].max()}


def notebook_rivals(prefill: str, small: bool) -> tuple[list[wb.Case], list[wb.Hypothesis]]:
    """Runs the notebook's cells that have the tag "rivals"."""
    names: dict[str, Any] = {"wb": wb, "product": product, "prefill": prefill, "small": small}
    for cell in nbformat.read(NOTEBOOK, as_version=4).cells:
        if "rivals" in cell.metadata.get("tags", []):
            exec(cell.source, names)
    return names["cases"], names["hypotheses"][: 3 if small else None]


def run_decimals(name: str, prefill: str, small: bool) -> dict[str, Any]:
    model, (cases, hypotheses) = load(name), notebook_rivals(prefill, small)
    start = time.perf_counter()
    found = wb.compare_hypotheses(model, cases, hypotheses)
    return {"seconds": time.perf_counter() - start, "report": repr(found), "rows": found.to_frame().to_dict("records")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["known", "nulls", "decimals"])
    parser.add_argument("--model", default=GRANITE, help="for the decimals")
    parser.add_argument("--prefill", default="", help="for the decimals")
    parser.add_argument("--small", action="store_true", help="half of the decimals, and the first three hypotheses")
    parser.add_argument("--out", type=Path, default=Path("out/hypotheses"), help="finished runs are kept here")
    args = parser.parse_args()
    if "known" in args.parts:
        rows = {task: remembered(args.out / f"{task}.json", partial(run_known, task)) for task in TASKS}
        print(pd.DataFrame(rows).to_string())
    if "nulls" in args.parts:
        nulls = []
        for seed in range(20):
            task, random_weights = list(TASKS)[seed % len(TASKS)], seed >= 10
            row = remembered(args.out / f"null-{seed}.json", partial(run_null, task, random_weights, seed))
            nulls.append({"task": task, "random weights": random_weights} | row)
        print(pd.DataFrame(nulls).round(2).to_string())
    if "decimals" in args.parts:
        path = args.out / f"decimals-{Path(args.model).name}.json"
        result = remembered(path, partial(run_decimals, args.model, args.prefill, args.small))
        print(result["report"], pd.DataFrame(result["rows"]).round(2).T.to_string(), sep="\n\n")


if __name__ == "__main__":
    main()
