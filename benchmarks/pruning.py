"""What does pruning cost on text of many kinds, beside Minitron's importance and Torch-Pruning?

    pip install --constraint constraints.txt --editable '.[benchmarks]'
    python benchmarks/pruning.py --texts test --parts rivals peer

docs/results.md lists the texts. Every rival gets the default's calibration. Finished models and results are kept, so
the script can resume; delete --out after changing the library. The "default" and "speed" parts are timed, so run them
on an idle machine, and "default" first.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from by_domain import SHARE, ByDomain, Row, parser
from shared import BLIMP_COLUMNS, remembered
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from workbench.measure.windows import take
from workbench.model.weights import copy_model
from workbench.studies.pruning import speed
from workbench.studies.pruning.budget import candidates
from workbench.studies.pruning.calibration import Calibration, token_limit

MINITRON = {"importance": "activation", "refit": False}
OTHER_AXES = {"channels": 1 / 8, "layers": 1 / 5}
PARTS = ("default", "rivals", "peer", "heads", "own_text", "axes", "task", "sparsity", "budget", "smaller", "speed")


class Benchmark(ByDomain):
    def short(self, **options: Any) -> wb.Model:
        return wb.prune(self.dense, calibration_tokens=self.args.short, **options)

    def against_default(self, title: str, rivals: dict[str, Row]) -> None:
        own = self.row("default", self.default)
        self.show(title, {"default": own} | rivals)
        for name, row in rivals.items():
            if len(row["losses"]) == len(self.texts):
                print(f"default / {name}: {self.ratio(own, row)}", flush=True)

    def rivals(self) -> None:
        minitron = partial(wb.prune, self.dense, mlp=SHARE, **MINITRON)
        self.against_default("Rivals", {"Minitron": self.row("Minitron", minitron)})

    def peer(self) -> None:
        """For a Llama."""
        from torch_pruning_peer import IMPORTANCES, Peer

        source = Calibration(self.dense, None, 0)
        peer = Peer(self.dense, take(source.windows(), token_limit(None)))
        rows = {name: self.row(f"Torch-Pruning {name}", partial(peer.prune, name, SHARE)) for name in IMPORTANCES}
        self.against_default("Torch-Pruning", rows)

    def own_text(self) -> None:
        if not self.args.calibration:
            print("\nPruning with a user's text is skipped: it needs --calibration.")
            return
        prune = partial(self.short, mlp=SHARE, calibration=self.args.calibration)
        name = f"{self.args.calibration.stem}, {self.args.short}"
        self.show("Calibrated on a user's text", {name: self.row(name, prune)})

    def heads(self) -> None:
        prune = partial(wb.prune, self.dense, heads=1 / 3)
        rows = {
            f"seed {seed}": self.row(
                f"heads, seed {seed}", partial(self.model, f"heads {seed}", partial(prune, seed=seed))
            )
            for seed in range(self.args.seeds)
        }
        rows["random"] = self.row("heads, random", partial(prune, importance="random"))
        self.show("A third of the heads removed", rows)

    def axes(self) -> None:
        for axis, share in OTHER_AXES.items():
            methods = {"default": {}, "activation, refit": {"importance": "activation"}}
            if axis == "channels":  # the default ranks them by activation
                del methods["default"]
            rows = {
                name: self.row(f"{axis}, {name}, {self.args.short}", partial(self.short, **{axis: share}, **options))
                for name, options in methods.items()
            }
            self.show(f"{share:.0%} of the {axis} removed", rows)

    def task(self) -> None:
        if not self.args.blimp:
            print("\nPruning for a task is skipped: it needs --blimp.")
            return
        split = wb.split_cases(wb.read_cases(self.args.blimp, columns=BLIMP_COLUMNS)[:400], seed=0)

        def accuracy(model: wb.Model) -> float:
            return float((wb.score(model, split.held_out).margins > 0).mean())

        methods = {"for the cases": {"cases": split.search}, "no cases": {}}
        rows = {
            name: self.row(
                f"task, {name}, {self.args.short}", partial(self.short, mlp=0.5, **options), accuracy=accuracy
            )
            for name, options in methods.items()
        }
        self.show(
            f"Half the neurons removed; dense gets {accuracy(self.dense):.1%} of {len(split.held_out)} cases", rows
        )

    def sparsity(self) -> None:
        sparsify = partial(wb.sparsify, self.dense, "2:4", calibration_tokens=self.args.short)
        rows = {
            method: self.row(f"2-4, {method}, {self.args.short}", partial(sparsify, method=method))
            for method in ("sparsegpt", "wanda")
        }
        self.show("Two of every four weights zeroed", rows)

    def budget(self) -> None:
        """Beside neurons alone at the same size, with the same calibration."""
        name = f"{self.args.budget:.0f} parameters, {self.args.short}"
        pruned = self.model(name, partial(self.short, max_parameters=self.args.budget))
        widths = [shape.mlp for shape in candidates(self.dense, int(self.args.budget))]
        alone = partial(self.short, mlp=1 - widths[0] / self.dense.d_mlp)  # the first candidate removes only neurons
        rows = {name: self.row(name, lambda: pruned), "neurons alone": self.row(f"{name}, neurons alone", alone)}
        self.show("Within a budget", rows)

    def smaller(self) -> None:
        """Quality against size and speed, beside a model of the same vocabulary that was small from the start."""
        name = self.args.smaller.rpartition("/")[2]
        models = {"dense": self.dense, "default": self.default(), name: wb.load(self.args.smaller)}
        self.show("Pruned, or small", {name: self.row(name, lambda own=own: own) for name, own in models.items()})
        in_memory = {name: copy_model(own) for name, own in models.items()}  # a mapped file would be slower
        print(wb.compare(in_memory, text_tokens=700, speed_rounds=3))

    def speed(self) -> None:
        def measure() -> dict[str, Any]:
            pruned = self.default()
            copies = [copy_model(self.dense), copy_model(pruned)]  # neither is memory-mapped
            speeds = speed.measure_speeds(copies, self.args.rounds)
            shares_removed = 1 - arithmetic(pruned) / arithmetic(self.dense)
            rows = {}
            for phase, removed in zip(("prefill", "decode"), shares_removed, strict=True):
                dense_speeds, pruned_speeds = getattr(speeds, phase).T
                saved = 1 - dense_speeds / pruned_speeds
                rows[phase] = {
                    "dense tokens/s": np.median(dense_speeds),
                    "pruned tokens/s": np.median(pruned_speeds),
                    "arithmetic removed": removed,
                    "time saved": np.median(saved),
                    "its lower quartile": np.quantile(saved, 0.25),
                    "its upper quartile": np.quantile(saved, 0.75),
                    "saved / removed": np.median(saved) / removed,
                }
            return rows

        print(pd.DataFrame(remembered(self.out / f"speed-{self.args.rounds}.json", measure)).T.to_string())


@torch.no_grad()
def arithmetic(model: wb.Model) -> np.ndarray:
    """The operations in the matrix products of a prefill and of a decoding step, attention included."""
    counts, cache = [], None
    for length in (speed.PROMPT_TOKENS, 1):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            ids = torch.zeros(1, length, dtype=torch.long, device=model.device)
            cache = model.hf(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).past_key_values
        counts.append(counter.get_total_flops())
    return np.array(counts)


def main() -> None:
    options = parser(__doc__, PARTS)
    options.add_argument("--calibration", type=Path, help="a user's text, from one of the domains")
    options.add_argument("--blimp", type=Path, help="BLiMP's distractor_agreement_relative_clause, as JSON Lines")
    options.add_argument("--short", type=int, default=4096, help="calibration tokens, from own_text to budget")
    options.add_argument("--seeds", type=int, default=2, help="for heads")
    options.add_argument("--budget", type=float, default=1e8, help="of parameters")
    options.add_argument("--smaller", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that was small")
    options.add_argument("--rounds", type=int, default=31, help="of timing")
    Benchmark(options.parse_args()).run()


if __name__ == "__main__":
    main()
