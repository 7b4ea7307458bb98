"""Influence against real retraining, on pythia-14m: the linear datamodeling score, planted errors, and growth.

    pip install --no-deps kronfluence einconv opt_einsum einops
    python benchmarks/influence.py --text wikitext.txt          # all parts, in about 80 minutes on two cores
    python benchmarks/influence.py planted

Each result is kept under --out as soon as it is known. The parts "short" and "default" are the datamodeling
scores of two runs. All settings were chosen on other passages, and on a planting with the noun "pilots".
"""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from shared import peak_megabytes, remembered

import workbench as wb
from workbench.cases.text import read_text
from workbench.studies.training_data.records import find_record

MODEL, PASSAGES, WORDS, RETRAININGS, QUERIES = "EleutherAI/pythia-14m", 256, 20, 50, 4
NOUNS = ("farmer", "doctor", "soldier", "teacher", "miner")
METHODS = ("unrolled", "ekfac", "gradient", "bm25")


def passages(text):
    """The first words of each paragraph, in a fixed random order."""
    lines = [line.split() for passage in read_text(text or wb.topics()) for line in passage.splitlines()]
    found = sorted({" ".join(words[:WORDS]) for words in lines if len(words) >= WORDS})
    return random.Random(0).sample(found, len(found))


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def datamodeling(settings, name, given):
    """For each case, Spearman's correlation of predicted and real margins over runs that drop 1% of the passages."""
    model, pool = wb.load(MODEL), passages(given.text)
    examples, held_out, unseen = pool[:PASSAGES], pool[PASSAGES:][:16], pool[PASSAGES + 16 :]
    cases = [wb.Case("", unseen[2 * at], unseen[2 * at + 1]) for at in range(QUERIES)]
    words = [passage.split() for passage in unseen[2 * QUERIES :]]
    plain = [own for own in words if own[12].isalpha() and own[13].isalpha() and own[12][0] != own[13][0]]
    cases += [wb.Case(" ".join(own[:12]), own[12], own[13]) for own in plain[:QUERIES]]
    tuned, seconds = timed(lambda: wb.finetune(model, examples, held_out=held_out, **settings))
    print(tuned.report, flush=True)

    def ours(method):
        found, seconds = timed(lambda: wb.influence(tuned, examples, cases, method=method))
        return {"scores": found.scores.tolist(), "seconds": seconds}

    def peer():
        import kronfluence_peer

        pairs = [both_answers(tuned, case) for case in cases]
        found, seconds = kronfluence_peer.scores(tuned, examples, pairs)
        return {
            f"kronfluence, damping {key}": {"scores": own.tolist(), "seconds": seconds} for key, own in found.items()
        }

    def retrain(number):
        rows = random.Random(number).sample(range(PASSAGES), round(0.01 * PASSAGES))
        retrained = find_record(tuned, examples, None).retrain(rows, f"Retraining {number}")
        return {"rows": rows, "margins": wb.score(retrained, cases).margins.tolist()}

    methods = remembered(given.out / name / "kronfluence.json", peer)
    for method in reversed(METHODS):
        methods[method] = remembered(given.out / name / f"{method}.json", lambda method=method: ours(method))
    runs = [remembered(given.out / name / f"run-{n}.json", lambda n=n: retrain(n)) for n in range(RETRAININGS)]
    real, table = np.array([run["margins"] for run in runs]), {}
    for method, found in methods.items():
        predicted = np.array([-np.array(found["scores"])[:, run["rows"]].sum(1) for run in runs])
        each = np.array([stats.spearmanr(a, b).statistic for a, b in zip(predicted.T, real.T, strict=True)])
        table[method] = {"all": each.mean(), "passages": each[:QUERIES].mean(), "words": each[QUERIES:].mean()}
        table[method] |= {"lowest": each.min(), "seconds": found["seconds"]}
    theirs, own = (np.array(methods[name]["scores"]) for name in ("kronfluence, damping None", "ekfac"))
    agreement = np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(theirs, own, strict=True)])
    print(f"One run takes {seconds:.0f} s. Our EK-FAC scores correlate with kronfluence's by {agreement:.3f}.")
    return table


def both_answers(model, case):
    """Two runs of tokens whose log-probabilities differ by the case's margin."""
    if case.is_sentences:
        return [[model.encoder.start_id, *model.tokenizer.encode(each)] for each in (case.correct, case.wrong)]
    length = model.tokenize(case.prompt).shape[1]
    return [model.tokenize(f"{case.prompt} {each}")[0, : length + 1].tolist() for each in (case.correct, case.wrong)]


def planting(model, pool, noun, seed):
    """Eight examples give a plural noun a singular verb. Sixteen decoys use the same words correctly."""
    planted = pd.read_json(wb.data_path("planted.jsonl"), lines=True)
    rng, texts = random.Random(seed), planted["text"].str.replace("sailor", noun).tolist()
    others = rng.sample(pool, PASSAGES + 16)
    examples = rng.sample(others[:PASSAGES] + texts, PASSAGES + len(texts))
    bad = {examples.index(text) for text, kind in zip(texts, planted["kind"], strict=True) if kind == "bad"}
    cases = [
        wb.Case(case.prompt.replace("sailor", noun), case.correct, case.wrong)
        for case in wb.read_cases(wb.data_path("planted_cases.csv"))
        if case.group == "plural"
    ]
    tuned = wb.finetune(model, examples, held_out=others[PASSAGES:], seed=seed)
    found = {"right before": wb.score(model, cases).accuracy, "right after": wb.score(tuned, cases).accuracy}
    for method in METHODS:
        top = wb.influence(tuned, examples, cases, method=method, mean=True).harmful(len(examples) // 20)
        found[method] = len(bad.intersection(top)) / len(bad)
    return found


def planted(given):
    """The share of the bad examples that are in the top 5%."""
    model, pool = wb.load(MODEL), passages(given.text)
    table = {
        noun: remembered(given.out / f"planted-{noun}.json", lambda n=noun, s=seed: planting(model, pool, n, s))
        for seed, noun in enumerate(NOUNS)
    }
    return table | {"mean": pd.DataFrame(table).mean(axis=1).to_dict()}


GROWTH = """
import json, sys, time
from pathlib import Path
import workbench as wb
name, method, folder = sys.argv[1:]
examples = json.loads(Path(folder, "examples.json").read_text())
tuned = wb.finetune(wb.load(name), examples, epochs=1)
start = time.perf_counter()
wb.influence(tuned, examples, wb.Case("The sailors", "were", "was"), method=method)
Path(folder, "seconds").write_text(str(time.perf_counter() - start))
"""


def growth(given):
    """One epoch, and one case. The memory is that of the whole process, with its fine-tuning."""
    words = " ".join(passages(given.text)).split()

    def measure(name, method, count):
        starts = random.Random(0).sample(range(len(words) - 8), count)
        (given.out / "examples.json").write_text(json.dumps([" ".join(words[at : at + 8]) for at in starts]))
        megabytes = peak_megabytes(GROWTH, name, method, given.out)
        return {"seconds": float((given.out / "seconds").read_text()), "MB": megabytes}

    given.out.mkdir(parents=True, exist_ok=True)
    sizes = [(MODEL, 256), (MODEL, 2560), ("HuggingFaceTB/SmolLM2-135M", 64)]
    jobs = {f"{name.split('/')[1]}-{method}-{n}": (name, method, n) for name, n in sizes for method in METHODS[:2]}
    return {key: remembered(given.out / f"{key}.json", lambda job=job: measure(*job)) for key, job in jobs.items()}


def removal(given):
    """A model learns 16 passages by heart. One edit unlearns them, and a control never saw them."""
    model, pool = wb.load(MODEL), passages(given.text)
    secret, other, related, keep = pool[:16], pool[16:32], pool[32:128], pool[128:192]
    settings = {"epochs": 25, "batch_size": 8, "held_out": pool[192:208]}
    knows, never = (wb.finetune(model, own, **settings) for own in (secret, other))
    edits = {"no edit": knows, "unlearned": wb.unlearn(knows, secret, keep=keep), "never saw it": never}
    table = {}
    for name, edited in edits.items():
        print(name, found := wb.check_removal(knows, edited, secret, related=related), sep="\n", flush=True)
        table[name] = {"verdict": found.verdict, "perplexity": found.perplexity_after}
    return table


RUNS = {"short": {"epochs": 2, "batch_size": 64, "learning_rate": 5e-5}, "default": {}}
PARTS = {name: partial(datamodeling, settings, name) for name, settings in RUNS.items()}
PARTS |= {part.__name__: part for part in (planted, growth, removal)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--text", type=Path, help="Paragraphs, one on each line. By default the bundled corpus.")
    parser.add_argument("--out", type=Path, default=Path("out/influence"))
    arguments = parser.parse_args()
    for part in arguments.parts:
        print(part, pd.DataFrame(PARTS[part](arguments)).T.round(3).to_string(), sep="\n", flush=True)
