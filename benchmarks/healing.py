"""Which ways of training heal a pruned model most in a given time?

    python benchmarks/healing.py --texts tuning --parts losses
    python benchmarks/healing.py --texts tuning --model EleutherAI/pythia-70m --parts sophia doremi
    python benchmarks/healing.py --texts test --parts long

The student is the default of benchmarks/pruning.py, and the text is what the teacher samples. In the first three parts
each run gets the same processor time, which leaves out the sampling, since all runs share the samples.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from by_domain import ByDomain, Row, parser

import workbench as wb
from workbench.measure.divergence import KL_ROWS, kl
from workbench.model.families import Anatomy
from workbench.model.hooking import hooked
from workbench.model.sites import site_name
from workbench.model.structure import Kind
from workbench.model.weights import copy_model
from workbench.running import runner
from workbench.running.packing import Tokens
from workbench.studies.pruning.corpus import Corpus
from workbench.studies.pruning.trainers import make_trainer, trainable_weights
from workbench.training.loop import schedule
from workbench.training.losses import next_token_loss
from workbench.training.trainer import Trainer, default_rate

PARTS = ("losses", "sophia", "doremi", "long")
WINDOW = 256  # as in wb.distill, whose samples are then the same

Make = Callable[[wb.Model, wb.Model], Trainer]


def shipped(model: wb.Model, teacher: wb.Model, **options: Any) -> Trainer:
    return make_trainer(model, teacher, steps=10**5, n_domains=len(Corpus(teacher, None, WINDOW).names), **options)


def mlp_weights(model: wb.Model, teacher: wb.Model) -> dict[str, torch.Tensor]:
    weights = trainable_weights(model, teacher)
    return {name: weight for name, weight in weights.items() if weight.requires_grad_(".mlp." in name).requires_grad}


def touched(model: wb.Model, teacher: wb.Model) -> Trainer:
    return Trainer(model, mlp_weights(model, teacher), next_token_loss(model, teacher))


def with_states(model: wb.Model, batch: runner.Batch, sites: list[str], train: bool) -> list[torch.Tensor]:
    """The [token, width] activations at the sites, and last the final states."""
    found, nodes = {}, torch.cat(batch.nodes)
    with hooked(model, {site: lambda value, _, site=site: found.update({site: value}) for site in sites}, reads=True):
        last = runner.forward(model, batch, grad=train)
    return [*(found[site].flatten(0, 1)[nodes] for site in sites), last[nodes]]


def hidden(model: wb.Model, teacher: wb.Model, weight: float) -> Trainer:
    """The KL, and the mean over layers of the residual stream's relative squared error."""
    sites = [site_name(layer, Kind.RESID_POST) for layer in range(model.n_layers)]

    def loss(windows: Sequence[Tokens], whole: Sequence[Tokens]) -> float:
        tokens, total = sum(len(window.ids) for window in whole), 0.0
        for batch in runner.plan(model, windows, share="none"):
            (*theirs, wanted), (*own, last) = (
                with_states(each, batch, sites, each is model) for each in (teacher, model)
            )
            value = sum(((a - b).square().sum(1) / b.square().sum(1)).sum() for a, b in zip(own, theirs, strict=True))
            value = weight * value / len(sites)
            for mine, goal in zip(last.split(KL_ROWS), wanted.split(KL_ROWS), strict=True):
                logits = runner.logits(teacher, goal), runner.logits(model, mine)
                value = value + kl(*(each.log_softmax(1) for each in logits)).sum()
            (value / tokens).backward()
            total += float(value.detach()) / tokens
        return total

    return Trainer(model, trainable_weights(model, teacher), loss)


def by_block(model: wb.Model, teacher: wb.Model) -> Trainer:
    """Each whole MLP is fitted to the teacher's, on the teacher's inputs. The error is relative to the stream."""
    layers = [
        [site_name(layer, kind) for kind in (Kind.MLP_IN, Kind.DOWN_PROJ, Kind.RESID_POST)]
        for layer in range(model.n_layers)
    ]

    def loss(windows: Sequence[Tokens], whole: Sequence[Tokens]) -> float:
        tokens, total = sum(len(window.ids) for window in whole), 0.0
        for batch in runner.plan(model, windows, share="none"):
            found = iter(with_states(teacher, batch, [site for sites in layers for site in sites], False))
            for block in Anatomy(model.hf).blocks:
                inputs, goal, stream = next(found), next(found), next(found)
                value = ((block.mlp(inputs) - goal).square().sum(1) / stream.square().sum(1)).sum() / tokens
                value.backward()
                total += float(value.detach())
        return total

    return Trainer(model, mlp_weights(model, teacher), loss)


class Benchmark(ByDomain):
    def timed(self, name: str, method: Make, factor: float) -> tuple[str, Row]:
        """A run of --seconds, with `factor` times the default rate. The rate's schedule follows the clock."""
        args, label, counted = self.args, f"{name}, rate x{factor:g}", [0]

        def build() -> wb.Model:
            model, spent = copy_model(self.default()), 0.0
            trainer, rate = method(model, self.dense), factor * default_rate(model)
            for batch in Corpus(self.dense, None, WINDOW).draw(args.batch_tokens, 0).batches:
                start = time.process_time()
                trainer.step(batch, rate * schedule(max(math.ceil(1000 * spent / args.seconds), 30), 1000))
                spent += time.process_time() - start
                if spent >= args.seconds:
                    break
            counted[0] = trainer.steps * args.batch_tokens
            return model

        return label, self.row(f"{label}, {args.seconds} s of {args.batch_tokens}", build, tokens=lambda _: counted[0])

    def closed(self, title: str, rows: dict[str, Row]) -> None:
        start = self.row("default", self.default)
        for row in rows.values():
            row["more"]["gap closed"] = (1 - self.rises(row) / self.rises(start)).mean()
        self.show(title, {"pruned": start} | rows)

    def losses(self) -> None:
        rows = dict(self.timed("KL", shipped, factor) for factor in self.args.rates)
        best = min(self.args.rates, key=lambda factor: self.rises(rows[f"KL, rate x{factor:g}"]).mean())
        methods = {"KL, MLPs only": touched, "KL and hidden states": partial(hidden, weight=10), "by block": by_block}
        self.closed("Losses", rows | dict(self.timed(name, method, best) for name, method in methods.items()))

    def sophia(self) -> None:
        methods = {"KL": shipped, "Sophia": partial(shipped, optimizer="sophia")}
        runs = (self.timed(name, method, factor) for name, method in methods.items() for factor in self.args.rates)
        self.closed("Adam and Sophia", dict(runs))

    def doremi(self) -> None:
        rows = dict([self.timed("KL", shipped, 1), self.timed("DoReMi", partial(shipped, doremi=True), 1)])
        self.closed("Equal shares and DoReMi", rows)
        print(f"DoReMi / equal shares: {self.ratio(*reversed(rows.values()))}")

    def healed(self, tokens: int) -> wb.Model:
        """A seed of its own keeps it from the cached samples of the timed runs, so its time includes sampling."""
        run = {"tokens": tokens, "checkpoint": self.out / "runs" / str(tokens), "seed": 1}
        return self.model(f"healed {tokens}", partial(wb.distill, self.default(), self.dense, **run))

    def long(self) -> None:
        name = f"healed {self.args.tokens}"
        self.closed("wb.distill with its defaults", {name: self.row(name, partial(self.healed, self.args.tokens))})


def main() -> None:
    options = parser(__doc__, PARTS)
    options.add_argument("--seconds", type=int, default=180, help="of processor time, for each timed run")
    options.add_argument("--batch-tokens", type=int, default=512, help="in each timed run")
    options.add_argument("--rates", type=float, nargs="+", default=[0.33, 1, 3], help="as multiples of the default")
    options.add_argument("--tokens", type=int, default=100_000, help="of the long run")
    Benchmark(options.parse_args()).run()


if __name__ == "__main__":
    main()
