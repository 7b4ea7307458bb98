"""What the benchmarks of pruning and healing share: models that are built once, and their perplexity by domain."""

import argparse
import os
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from shared import remembered

import workbench as wb
from workbench.cases.text import read_text
from workbench.measure.perplexity import perplexity_of
from workbench.measure.windows import take, text_windows

SHARE = 0.25
RUINED = 10_000  # after such a rise on one domain, the others are not measured

Row = dict[str, Any]


def parser(description: str, parts: tuple[str, ...]) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("--texts", type=Path, required=True, help="a folder with a .txt file for each domain")
    found.add_argument("--text-tokens", type=int, default=1536, help="from each, in windows from all over it")
    found.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    found.add_argument("--parts", nargs="+", choices=parts, default=parts)
    found.add_argument("--out", type=Path, default=Path("out/pruning"), help="models and results are kept here")
    return found


class ByDomain:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.out = args, args.out / args.model.rpartition("/")[2]
        os.environ["WORKBENCH_CACHE"] = str(args.out / "cache")  # empty at first, so that sampling is timed too
        self.dense = wb.load(args.model)
        self.texts = {path.stem: read_text(path) for path in sorted(args.texts.glob("*.txt"))}
        if not self.texts:
            raise SystemExit(f"{args.texts} has no .txt files.")

    def run(self) -> None:
        for part in self.args.parts:
            getattr(self, part)()

    def model(self, name: str, build: Callable[[], wb.Model]) -> wb.Model:
        """Built and saved the first time, with what that cost."""
        folder = self.out / "models" / name
        if not folder.exists():
            start = time.perf_counter()
            model = build()
            peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e6
            cost = {"seconds": time.perf_counter() - start, "threads": torch.get_num_threads(), "peak GB so far": peak}
            print(f"{name}: {cost}\n{model.report}", flush=True)
            remembered(self.out / "costs" / f"{name}.json", lambda: cost)
            model.save(folder)
        return wb.load(folder)

    def default(self) -> wb.Model:
        return self.model("default", lambda: wb.prune(self.dense, mlp=SHARE))

    def row(self, name: str, build: Callable[[], wb.Model], **more: Callable[[wb.Model], float]) -> Row:
        """Each domain's loss in each window, and the figures that `more` gives."""

        def measure() -> Row:
            model, losses = build(), {}
            for domain, passages in self.texts.items():
                found = perplexity_of(
                    model, take(text_windows(self.dense, passages, 512, seed=0), self.args.text_tokens)
                )
                losses[domain] = [(-found.log_probs).tolist(), found.n_tokens.tolist()]
                if name != "dense" and float(found) > RUINED * np.exp(mean_loss(self.reference["losses"][domain])):
                    break
            return {"losses": losses, "more": {key: figure(model) for key, figure in more.items()}}

        return remembered(self.out / f"{self.args.texts.name}-{self.args.text_tokens}" / f"{name}.json", measure)

    @cached_property
    def reference(self) -> Row:
        return self.row("dense", lambda: self.dense)

    def rises(self, row: Row) -> pd.Series:
        """The log of the rise in perplexity, by domain."""
        dense = self.reference["losses"]
        return pd.Series({name: mean_loss(own) - mean_loss(dense[name]) for name, own in row["losses"].items()})

    def show(self, title: str, rows: dict[str, Row]) -> None:
        logs = pd.DataFrame({name: self.rises(row) for name, row in rows.items()}).T
        frame = np.exp(logs.assign(mean=logs.mean(axis=1, skipna=False)))
        frame = frame.join(pd.DataFrame({name: row["more"] for name, row in rows.items()}).T)
        dense = {name: round(float(np.exp(mean_loss(own))), 1) for name, own in self.reference["losses"].items()}
        print(f"\n{title}: the rise in perplexity from {dense}", flush=True)
        print(frame.to_string(float_format="{:,.3f}".format), flush=True)

    def ratio(self, row: Row, other: Row) -> str:
        """The geometric mean of the ratio of perplexities, with a 95% bootstrap over each domain's windows."""
        rng, means, draws = np.random.default_rng(0), [], []
        for name, (sums, counts) in row["losses"].items():
            differences, counts = np.subtract(sums, other["losses"][name][0]), np.array(counts)
            chosen = rng.integers(len(counts), size=(10000, len(counts)))
            means.append(differences.sum() / counts.sum())
            draws.append(differences[chosen].sum(1) / counts[chosen].sum(1))
        low, high = np.exp(np.quantile(np.mean(draws, axis=0), [0.025, 0.975]))
        lower = f"lower in {sum(mean < 0 for mean in means)} of {len(means)} domains"
        return f"{np.exp(np.mean(means)):.3f} ({low:.3f} to {high:.3f}), {lower}"


def mean_loss(windows: list[list[float]]) -> float:
    return sum(windows[0]) / sum(windows[1])
