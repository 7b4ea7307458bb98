"""This checkout beside another one: the time of four common jobs, and how many files the main path crosses.

    git worktree add ../earlier 28df443
    python benchmarks/two_versions.py ../earlier

The two take turns, each in a process of its own, and their results must agree. Each measurement is kept under --out, so
a second call carries on. Run it on an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from shared import remembered

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure_here() -> dict:
    """It uses only public names, from whichever checkout is first on the path."""
    import workbench as wb

    model = wb.load(MODEL)
    cases = wb.decimal_cases(128, phrasings="bigger")
    neurons = [wb.Neuron(layer, 7) for layer in range(0, model.n_layers, 4)]
    jobs = {
        "scoring": lambda: wb.score(model, cases, top=False).margins,
        "attribution": lambda: wb.attribute(model, cases[:48]).scores[:, :64],
        "ablation": lambda: wb.effects(model, cases[:24], neurons).changes,
        "generation": lambda: list(
            map(len, wb.generate(model, [case.prompt for case in cases[:64]], max_new_tokens=12))
        ),
    }
    wb.score(model, cases[:8])  # a first call sets kernels up

    files = set()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    wb.score(model, [wb.Case("The keys to the cabinet", "are", "is")])
    sys.setprofile(None)
    measured = {"files": sum(file.is_relative_to(Path(wb.__file__).parent) for file in files), "jobs": {}}
    for name, job in jobs.items():
        start = time.perf_counter()
        result = job()
        measured["jobs"][name] = {"seconds": time.perf_counter() - start, "result": np.asarray(result).tolist()}
    return measured


def measure(checkout: Path) -> dict:
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "TQDM_DISABLE": "1"}
    return json.loads(subprocess.check_output([sys.executable, __file__, "--here", "."], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("out/two_versions"))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        print(json.dumps(measure_here()))
        return

    checkouts = {"ours": Path(__file__).parents[1], "other": args.other}
    rounds: dict[str, list[dict]] = {name: [] for name in checkouts}
    for turn in range(args.rounds):
        for name in sorted(checkouts, reverse=turn % 2 == 1):
            rounds[name].append(remembered(args.out / f"{name}-{turn}.json", partial(measure, checkouts[name])))
    print(f"wb.score runs code in {rounds['ours'][0]['files']} files here, and {rounds['other'][0]['files']} there.")
    for job in rounds["ours"][0]["jobs"]:
        ours, other = ([measured["jobs"][job] for measured in rounds[name]] for name in checkouts)
        np.testing.assert_allclose(ours[0]["result"], other[0]["result"], atol=1e-3)
        ratios = [mine["seconds"] / theirs["seconds"] for mine, theirs in zip(ours, other, strict=True)]
        print(f"{job} takes {np.median(ratios):.2f} times as long here ({min(ratios):.2f} to {max(ratios):.2f}).")


if __name__ == "__main__":
    main()
