"""What `test_workers.py` runs, in its own process and in two that work together: worker_jobs.py JOB FOLDER."""

import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
from accelerate import PartialState

import workbench as wb
from workbench.causal.attribution import Method, per_case_scores
from workbench.causal.units import UnitIndex
from workbench.measure.margins import MarginTask
from workbench.measure.windows import take
from workbench.running import runner, workers
from workbench.studies.meanings import indexing
from workbench.studies.pruning.calibration import Calibration
from workbench.support import launch
from workbench.training.trainer import Trainer

SHORT = {"calibration": tiny.TEXT, "calibration_tokens": 1500}
RUN = {"tokens": 8 * 150, "batch_tokens": 150, "window": 50, "learning_rate": 1e-3, "evaluate_every": 2}


def logits(model):
    return tiny.logits(model, model.tokenize(tiny.OTHER_TEXT[0]))[0, :30].numpy()


def atlas(model, text=tiny.TEXT[:21], **options):
    found = wb.atlas(model, text, exemplars=3, **{"cache": False} | options)
    profiles = [found[wb.Neuron(layer, index)] for layer in range(3) for index in range(0, 48, 5)]
    rows = [[each.mean, each.std, each.positive.rate, *each.quantiles.values()] for each in profiles]
    for side in [side for each in profiles for side in (each.positive, each.negative)]:
        for each in side.exemplars:  # the text up to its peak decides the activation, even in a tie
            rows.append(
                [each.activations[each.peak_index] / 200, *"".join(each.tokens[: each.peak_index + 1]).encode()]
            )
    return np.concatenate(rows)


def attribution(model, cases):
    found = wb.attribute(model, cases, layers=[0, 2], per_token=False)
    return np.concatenate([found.baseline, found.scores.ravel()])


@workers.divisible
def scores_of_each_case(model):
    return per_case_scores(MarginTask(model, tiny.CASES), UnitIndex(model, wb.Neuron), Method("gradient"))[1].numpy()


def distilled(model, **options):
    return logits(wb.distill(tiny.build(seed=1), model, tiny.TEXT, **RUN | options))


def influence(model, method):
    examples = [text[:40] for text in tiny.TEXT[:12]]
    return wb.influence(
        wb.finetune(model, examples, epochs=2, batch_size=6), examples, tiny.CASES[:2], method=method
    ).scores


def diagnosis(model):
    found = wb.diagnose(model, wb.decimal_cases(60, chat=False), max_neurons=4, controls=1, text_tokens=256)
    return np.concatenate([[step.loss, *(neuron.index for neuron in step.neurons)] for step in found.steps])


def trained_direction(model):
    direction = torch.zeros(32)
    with wb.steer(model, "blocks.1.hook_resid_post", direction):
        wb.train(model, direction, lambda cases: -wb.margins(model, cases), wb.decimal_cases(24, chat=False), steps=4)
    return direction.numpy()


def extraction(model):
    found = wb.extraction(model, tiny.TEXT[:9], prefix=6, suffix=2, stride=7, top_k=200, control=False)
    return np.concatenate([found.log_probs, found.log_probs_without_top_k, found.starts])


DIVIDED = {
    "unrolled influence": lambda model: influence(model, "unrolled"),
    "EK-FAC": lambda model: influence(model, "ekfac") / 100,
    "atlas": atlas,
    "attribution": lambda model: attribution(model, wb.decimal_cases(62, chat=False)[:61]),
    "scores of each case": scores_of_each_case,
    "second-order pruning": lambda model: logits(wb.prune(model, mlp=0.25, heads=0.5, layers=0.34, **SHORT)),
    "activation pruning": lambda model: logits(
        wb.prune(model, channels=0.25, layers=0.34, importance="activation", **SHORT)
    ),
    "gradient pruning": lambda model: logits(wb.prune(model, mlp=0.5, cases=tiny.CASES, refit=False)),
    "sparsity": lambda model: logits(wb.sparsify(model, method="wanda", **SHORT)),
    "extraction": extraction,
    "a trained direction": trained_direction,
    "distillation": lambda model: distilled(model, tokens=8 * 1024, batch_tokens=1024, evaluate_every=8),
}
TOO_SMALL = {  # one worker gets nothing
    "one passage": lambda model: atlas(model, tiny.TEXT[:1]),
    "one case": lambda model: attribution(model, tiny.CASES[:1]),
    "one window": lambda model: logits(wb.prune(model, mlp=0.5, calibration=tiny.TEXT[0][:150])),
    "one window a step": lambda model: distilled(model, tokens=64, batch_tokens=16),
}
OTHERS = {
    "a budget": lambda model: logits(wb.prune(model, max_parameters=48000, **SHORT)),
    "DoReMi": lambda model: logits(
        wb.distill(
            tiny.build(seed=1),
            model,
            {"a": tiny.TEXT, "b": tiny.OTHER_TEXT},
            tokens=1024,
            batch_tokens=256,
            window=32,
            domain_weights="doremi",
        )
    ),
    "a diagnosis": diagnosis,
}
STUDIES = DIVIDED | TOO_SMALL | OTHERS


def counted(study):
    """Its result, and how many tokens this process ran."""
    model = tiny.build()
    take(Calibration(model, None, 0).windows(), 4096)  # sampling is not divided, so it is cached beforehand
    with patch.object(runner, "call_model", wraps=runner.call_model) as call:
        result = study(model)
    return {"result": result, "tokens": sum(each.args[1].ids.numel() for each in call.call_args_list)}


def studies(folder):
    for name, study in STUDIES.items():
        np.savez(folder / f"{name}-{launch.rank()}.npz", **counted(study))
    model, nudged, vector = tiny.build(), tiny.build(), torch.full((2,), float(launch.rank()))
    nudged.hf.lm_head.weight.data += 1e-5 * launch.rank()

    def fail_in_the_second(logits, case):
        return logits[0] * (torch.nan if launch.rank() else 1)

    for call in (
        lambda: wb.attribute(model, tiny.CASES, metric=fail_in_the_second),
        lambda: wb.attribute(model, tiny.CASES, metric=lambda logits, case: logits[0] * (1 // (1 - launch.rank()))),
        lambda: wb.attribute(nudged, tiny.CASES),
        lambda: wb.attribute(model, tiny.CASES[launch.rank() :]),
        lambda: wb.train(model, iter([vector]), lambda rows: (vector - 5).square(), [0, 1], steps=1),
    ):
        try:
            call()
        except (wb.WorkbenchError, ZeroDivisionError) as error:
            print(error)


def dying(owner, name, calls, how=signal.SIGKILL):
    """The second worker gets a signal at a method's call."""
    original, seen = getattr(owner, name), []

    def method(*args):
        seen.append(True)
        if launch.rank() == 1 and len(seen) == calls:
            os.kill(os.getpid(), how)
        return original(*args)

    return patch.object(owner, name, method)


def killed_in_training(folder):
    PartialState()  # as a script may, before any study
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with dying(Trainer, "step", 4, signal.SIGINT):
        distilled(tiny.build(), checkpoint=folder / "run")
    with dying(indexing._Indexer, "_add", 1, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        atlas(tiny.build(), cache=True)
    with dying(Trainer, "step", 3):
        distilled(tiny.build(), checkpoint=folder / "run")


def killed_in_indexing(folder):
    np.save(folder / f"resumed-{launch.rank()}.npy", distilled(tiny.build(), checkpoint=folder / "run"))
    with dying(indexing._Indexer, "_add", 2), patch.multiple(indexing, _SAVE_EVERY=0, _PASSES_PER_ROUND=2):
        atlas(tiny.build(), cache=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](Path(sys.argv[2]))
