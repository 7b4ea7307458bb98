"""What docs/results.md reports: the cost of an atlas, and whether labels, concepts and clusters hold on other text.

    python benchmarks/atlas.py speed explorer concepts amplify labels clusters

Each part's result is kept under --out, so a second run carries on. Run the timed parts on an idle machine.
"""

import argparse
import json
import random
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import binomtest
from shared import remembered

import workbench as wb
from workbench.cases.text import read_text
from workbench.measure.windows import text_windows
from workbench.running import runner
from workbench.studies.meanings.descriptions import GOOD_SCORE, LabelTest
from workbench.studies.meanings.embedder import MINILM, load_embedder
from workbench.studies.meanings.signs import SignedNeuron
from workbench.studies.meanings.vectors import NeuronVectors

PHRASES = json.loads(wb.data_path("topics.json").read_text())
OPENINGS = ["Here is something I read:", "Yesterday we talked about", "The next page says:", "I keep thinking about"]


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speed(model: wb.Model) -> dict:
    """Against stock transformers on sorted, padded batches, and against our own pass with no output head."""
    text = read_text(wb.topics())[:128]
    windows = sorted(text_windows(model, text, 128), key=lambda window: len(window.ids))

    @torch.no_grad()
    def stock(size: int) -> None:
        for start in range(0, len(windows), size):
            rows = [torch.tensor(window.ids) for window in windows[start : start + size]]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            model.hf(ids.to(model.device), use_cache=False)

    def bare() -> None:
        for batch in runner.plan(model, windows):
            runner.forward(model, batch)

    size = min((4, 8, 16), key=lambda size: seconds(partial(stock, size)))
    jobs = {"atlas": lambda: wb.atlas(model, text, cache=False), "stock": partial(stock, size), "bare": bare}
    rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(3)]
    ratios = {
        f"atlas / {name}": np.median([each["atlas"] / each[name] for each in rounds]) for name in ("stock", "bare")
    }
    return {"tokens": sum(len(window.ids) for window in windows), "batch": size, "rounds": rounds, **ratios}


def explorer(model: wb.Model) -> dict:
    """From a click on Ablate until before and after, the map and the ranking are shown."""
    app, rounds = wb.explore(model, atlas=wb.atlas(model)), []
    for button in app._ranking.children[:7]:
        button.click()
        rounds.append(seconds(app._ablate_button.click))
    return {"seconds": np.median(rounds)}


def found(model: wb.Model, by: str) -> dict[str, wb.Concept]:
    atlas, topics = wb.atlas(model), wb.topics()
    examples = topics if by == "examples" else dict.fromkeys(topics)
    return {name: wb.find_concept(model, PHRASES[name], examples=examples[name], atlas=atlas) for name in topics}


def concepts(model: wb.Model) -> dict:
    """AUC on the held-out passages. The control is the same neurons on the other topics."""
    results = {}
    for by in ("phrase", "examples"):
        auc = wb.separation(model, found(model, by)).auc
        results[by] = dict(zip(PHRASES, auc.diagonal().round(3), strict=True))
        results[f"{by}, other topics"] = auc[~np.eye(len(auc), dtype=bool)].mean()
    return results


def sampled(model: wb.Model, block, seed: int) -> list[str]:
    """Three samples of 24 tokens after each opening, without the opening."""
    inputs = model.tokenizer(OPENINGS * 3, return_tensors="pt", padding=True, padding_side="left").to(model.device)
    torch.manual_seed(seed)
    with block:
        ids = model.hf.generate(
            **inputs, do_sample=True, top_k=40, temperature=1.0, max_new_tokens=24, min_new_tokens=24
        )
    return model.tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def amplify(model: wb.Model) -> dict:
    """A sample's topic is the one whose held-out passages are nearest to it, by the embedder alone."""
    embed = load_embedder(MINILM)
    centres = torch.stack([embed(passages).mean(0) for passages in wb.topics(held_out=True).values()])
    centres = torch.nn.functional.normalize(centres - centres.mean(0), dim=1)
    results: dict = {"plain": {}, "amplified": {}, "perplexity": {}, "samples": {}}
    for topic, (name, concept) in enumerate(found(model, "phrase").items()):
        for kind, block in (("plain", nullcontext()), ("amplified", concept.amplified(model))):
            texts = sampled(model, block, seed=topic)
            results[kind][name] = int(((embed(texts) @ centres.T).argmax(1) == topic).sum())
            results["perplexity"].setdefault(kind, []).append(float(wb.perplexity(model, texts)))
        results["samples"][name] = texts[0]
    results["perplexity"] = {kind: np.median(values) for kind, values in results["perplexity"].items()}
    for kind in ("plain", "amplified"):
        test = binomtest(sum(results[kind].values()), 3 * len(OPENINGS) * len(PHRASES))
        results[f"{kind} share"] = test.statistic, *test.proportion_ci()
    return results


def labels(model: wb.Model) -> dict:
    """The share of labels that hold. The control gives each neuron the label of another."""
    rng, atlas, results = random.Random(0), wb.atlas(model), {}
    drawn = [SignedNeuron(atlas.neuron(row), rng.choice((1, -1))) for row in rng.sample(range(len(atlas)), 320)]
    topical = [signed for concept in found(model, "phrase").values() for signed in concept.signed_neurons(model)[:20]]
    windows = list(text_windows(model, read_text(wb.topics(held_out=True)), 128))
    for name, signed_neurons in (("random", drawn), ("topical", topical)):
        signed_neurons = [signed for signed in signed_neurons if atlas[signed.neuron].side(signed.sign).exemplars]
        test = LabelTest(model, NeuronVectors(atlas, load_embedder(MINILM)), windows, signed_neurons)
        guesses = [
            test.simulator.best_label(signed, atlas[signed.neuron].side(signed.sign).exemplars)
            for signed in signed_neurons
        ]
        for kind, given in (("own", guesses), ("shuffled", rng.sample(guesses, len(guesses)))):
            scores = [test.score(place, guess) or 0 for place, guess in enumerate(given)]
            results[f"{name}, {kind}"] = sum(score >= GOOD_SCORE for score in scores), len(scores)
    return results


def clusters(model: wb.Model) -> dict:
    """Ten neurons of each of six topics, found by example and so without the embedder, are mixed and sorted again."""
    rng, concepts, rounds = random.Random(0), found(model, "examples"), []
    for _ in range(10):
        truth = {neuron: topic for topic in rng.sample(list(concepts), 6) for neuron in concepts[topic].neurons[:10]}
        groups = wb.cluster(model, list(truth), groups=6)
        shuffled = dict(zip(truth, rng.sample(list(truth.values()), len(truth)), strict=True))
        members = [[[topics[n] for n in group.neurons] for group in groups] for topics in (truth, shuffled)]
        rounds.append([sum(max(map(own.count, own)) for own in each) / len(truth) for each in members])
    return dict(zip(("purity", "shuffled"), np.mean(rounds, axis=0), strict=True))


PARTS = {part.__name__: part for part in (speed, explorer, concepts, amplify, labels, clusters)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("out/atlas"))
    args = parser.parse_args()
    model = wb.load(args.model)
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
    for name in args.parts:
        result = remembered(args.out / Path(args.model).name / f"{name}.json", partial(PARTS[name], model))
        print(name, json.dumps(result, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
