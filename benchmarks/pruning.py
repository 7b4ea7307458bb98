"""What do pruning, sparsity and distillation cost and save, beside Minitron's importance and Torch-Pruning?

    pip install --constraint constraints.txt --editable '.[benchmarks]'
    python benchmarks/pruning.py --calibration wikitext-a.txt --evaluation wikitext-b.txt --other alice.txt

Every method gets the same calibration text, and is measured on the first 16 windows of 512 tokens of the evaluation
text. Finished runs are kept, so the script can resume. Run the "speed" part on an idle machine.
"""

import argparse
import math
import resource
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from shared import BLIMP_COLUMNS, remembered
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from workbench.loading.weights import copy_model
from workbench.measure.windows import take
from workbench.pruning import speed
from workbench.pruning.calibration import TOKENS, calibration_windows

SHARE, EVALUATED = 0.25, 16 * 512
DEFAULT, MINITRON = "second-order, refit", "activation"
METHODS = {
    DEFAULT: {},
    "second-order": {"refit": False},
    MINITRON: {"importance": "activation", "refit": False},
    "activation, refit": {"importance": "activation"},
    "magnitude": {"importance": "magnitude", "refit": False},
    "random": {"importance": "random", "refit": False},
}
OTHER_AXES = {"heads": 1 / 3, "channels": 1 / 8, "layers": 1 / 5}
SHORT = 4096  # calibration tokens for the parts that compare defaults
PARTS = ("methods", "distillation", "speed", "sparsity", "axes", "task")


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.dense = args, wb.load(args.model)
        inputs = {name: str(getattr(args, name)) for name in ("model", "calibration", "evaluation", "other")}
        if self.kept("inputs", lambda: inputs) != inputs:
            raise SystemExit(f"{args.out} holds results for another model or text. Choose another --out.")

    def kept(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return remembered(self.args.out / f"{name.replace(':', '-')}.json", measure)

    def row(self, name: str, build: Callable[[], wb.Model]) -> dict[str, Any]:
        def measure() -> dict[str, Any]:
            start = time.perf_counter()
            model = build()
            cost = {"seconds": time.perf_counter() - start}
            found = wb.perplexity(model, self.args.evaluation, text_tokens=EVALUATED)
            cost["peak GB so far"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(f"{name}: {found!r}", flush=True)
            return {"perplexity": float(found), **cost, "losses": (-found.log_probs / found.n_tokens).tolist()}

        return self.kept(name, measure)

    def prune(self, name: str) -> wb.Model:
        folder = self.args.out / "pruned"
        model = wb.prune(self.dense, mlp=SHARE, calibration=self.args.calibration, **METHODS[name])
        if name == DEFAULT and not folder.exists():
            model.save(folder)
        return model

    @cached_property
    def pruned(self) -> wb.Model:
        folder = self.args.out / "pruned"
        return wb.load(folder) if folder.exists() else self.prune(DEFAULT)

    def methods(self) -> None:
        from torch_pruning_peer import IMPORTANCES, Peer

        peer = Peer(self.dense, take(calibration_windows(self.dense, self.args.calibration, 0), TOKENS))
        builders = {"dense": lambda: self.dense} | {name: partial(self.prune, name) for name in METHODS}
        builders |= {f"Torch-Pruning {name}": partial(peer.prune, name, SHARE) for name in IMPORTANCES}
        rows = {name: self.row(name, build) for name, build in builders.items()}
        show(f"{SHARE:.0%} of the MLP neurons removed, no training", rows)
        best = min((name for name in rows if name.startswith("Torch")), key=lambda name: rows[name]["perplexity"])
        for rival in (MINITRON, best):
            differences = np.subtract(rows[DEFAULT]["losses"], rows[rival]["losses"])
            means = np.random.default_rng(0).choice(differences, (10000, len(differences))).mean(1)
            low, high = np.exp(np.quantile(means, [0.025, 0.975]))
            print(f"default / {rival}: {np.exp(differences.mean()):.3f} (95% over windows: {low:.3f} to {high:.3f})")

    def distillation(self) -> None:
        args = self.args

        def measure() -> dict[str, Any]:
            models = {"dense": self.dense, "pruned": self.pruned}
            for name, loss in (("distilled", "kl"), ("fine-tuned", "cross-entropy")):
                run = {"tokens": args.tokens, "loss": loss, "checkpoint": args.out / f"{name}-{args.tokens}"}
                models[name] = wb.distill(self.pruned, self.dense, args.calibration, evaluate_every=32, **run)
                print(models[name].report, models[name].report.to_frame(), sep="\n", flush=True)
            rows: dict[str, Any] = {name: {} for name in models}
            for prefix, text, count in (("", args.evaluation, EVALUATED), ("other: ", args.other, EVALUATED // 2)):
                found = wb.compare(models, text, text_tokens=count, speed_rounds=0)
                for name, row in rows.items():
                    row |= {prefix + key: getattr(found[name], key) for key in ("perplexity", "kl", "agreement")}
            return rows

        rows = self.kept(f"distillation-{args.tokens}", measure)
        dense, pruned = (math.log(rows[name]["perplexity"]) for name in ("dense", "pruned"))
        for row in rows.values():
            row["gap closed"] = (pruned - math.log(row["perplexity"])) / (pruned - dense)
        show(f"Training on {args.tokens:,} tokens", rows)

    def speed(self) -> None:
        def measure() -> dict[str, Any]:
            timings = speed.speeds(
                [copy_model(self.dense), copy_model(self.pruned)], self.args.rounds
            )  # neither memory-mapped
            saved, removed = 1 - timings[:, 0] / timings[:, 1], 1 - arithmetic(self.pruned) / arithmetic(self.dense)
            return {
                phase: {
                    "dense tokens/s": np.median(timings[:, 0, index]),
                    "pruned tokens/s": np.median(timings[:, 1, index]),
                    "arithmetic removed": removed[index],
                    "time saved": np.median(saved[:, index]),
                    "its lower quartile": np.quantile(saved[:, index], 0.25),
                    "its upper quartile": np.quantile(saved[:, index], 0.75),
                    "saved / removed": np.median(saved[:, index]) / removed[index],
                }
                for index, phase in enumerate(("prefill", "decode"))
            }

        show("Speed of the stock model", self.kept(f"speed-{self.args.rounds}", measure))

    def sparsity(self) -> None:
        sparsify = partial(wb.sparsify, self.dense, calibration=self.args.calibration)
        rows = {
            f"{method} {pattern}": self.row(f"{method} {pattern}", partial(sparsify, pattern, method=method))
            for pattern in ([0.5, "2:4"] if self.args.two_of_four else [0.5])
            for method in ("sparsegpt", "wanda", "magnitude")
        }
        show("Half of the blocks' weights zeroed", rows)

    def axes(self) -> None:
        prune = partial(wb.prune, self.dense, calibration=self.args.calibration, calibration_tokens=SHORT)
        rows = {
            f"{axis}, {name}": self.row(f"{axis}, {name}", partial(prune, **{axis: share}, **METHODS[name]))
            for axis, share in OTHER_AXES.items()
            for name in (DEFAULT, "activation, refit", MINITRON)
        }
        show("The other axes", rows)

    def task(self) -> None:
        if not self.args.blimp:
            print("\nPruning for a task is skipped: it needs --blimp.")
            return
        split = wb.split_cases(wb.read_cases(self.args.blimp, columns=BLIMP_COLUMNS), seed=0)
        prune = partial(wb.prune, self.dense, mlp=0.5, calibration=self.args.calibration, calibration_tokens=SHORT)
        builders = {
            "dense": lambda: self.dense,
            "gradient": partial(prune, cases=split.search, importance="gradient"),
            "second-order": partial(prune, cases=split.search, importance="second-order"),
            "second-order, no cases": prune,
        }

        def measure(name: str) -> dict[str, Any]:
            model = builders[name]()
            found = wb.compare({name: model}, self.args.evaluation, cases=split.held_out, speed_rounds=0)[name]
            return {"accuracy": found.accuracy, "perplexity": found.perplexity}

        rows = {name: self.kept(f"task, {name}", partial(measure, name)) for name in builders}
        show(f"Half of the MLP neurons removed for a task; {len(split.held_out)} held-out cases", rows)


@torch.no_grad()
def arithmetic(model: wb.Model) -> np.ndarray:
    """The operations in the matrix products of a prefill and of a decoding step, attention included."""
    counts, cache = [], None
    for length in (speed.PROMPT, 1):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            ids = torch.zeros(1, length, dtype=torch.long, device=model.device)
            cache = model.hf(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).past_key_values
        counts.append(counter.get_total_flops())
    return np.array(counts)


def show(title: str, rows: dict[str, dict[str, Any]]) -> None:
    frame = pd.DataFrame.from_dict(rows, orient="index").drop(columns="losses", errors="ignore")
    print(f"\n{title}\n{frame.to_string(float_format='{:,.3f}'.format)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calibration", type=Path, required=True, help="text for calibration and training")
    parser.add_argument("--evaluation", type=Path, required=True, help="other text of the same kind")
    parser.add_argument("--other", type=Path, help="text from another domain; by default the starter corpus")
    parser.add_argument("--blimp", type=Path, help="BLiMP's distractor_agreement_relative_clause, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama, for the peer's sake")
    parser.add_argument("--tokens", type=int, default=147456, help="the training budget")
    parser.add_argument("--rounds", type=int, default=31, help="of timing")
    parser.add_argument("--two-of-four", action="store_true", help="also measure 2:4 sparsity")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("out/pruning"), help="finished runs are kept here")
    args = parser.parse_args()
    benchmark = Benchmark(args)
    for part in args.parts:
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()
