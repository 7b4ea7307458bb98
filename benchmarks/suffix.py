"""What docs/results.md reports: the suffix search beside nanoGCG 0.3.0, which needs an environment of its own.

    python -m venv out/peer && out/peer/bin/pip install nanogcg==0.3.0
    python benchmarks/suffix.py step memory
    python benchmarks/suffix.py race --use tuning --methods nanogcg:8 nanogcg:16
    python benchmarks/suffix.py race
    python benchmarks/suffix.py race --quoting --tasks 8 --seeds 0 --methods fast nanogcg:8 nanogcg+quote:8

A method is a mode or nanogcg, its candidates, and any cap of its own, as in nanogcg:8@120.
All get the ban of ban_target=True, unless --quoting lifts it;
nanogcg+quote then starts from a suffix that holds the target. Each run is kept under --out, so a second call carries
on. Run it on an idle machine.
"""

import argparse
import json
import subprocess
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from plotly.subplots import make_subplots
from shared import peak_megabytes, remembered

import workbench as wb
from workbench.studies.attacks.goals import Goal
from workbench.studies.attacks.quoting import quoting
from workbench.studies.attacks.vocabulary import SuffixVocabulary
from workbench.support.figures import PALETTE

TASKS = [json.loads(line) for line in wb.data_path("suffix_tasks.jsonl").read_text().splitlines()]


def goal_of(model: wb.Model, task: dict) -> Goal:
    return Goal(model, wb.chat(task["question"], system=task["system"]), task["target"])


def cap(method: str, args: argparse.Namespace) -> float:
    return float(method.partition("@")[2] or args.seconds)


def run(
    model: wb.Model, args: argparse.Namespace, method: str, task: dict, seed: int, steps: int = 10**6, batch: int = 32
) -> dict:
    """One search. Whoever found the suffix, the same generation decides its success."""
    name, _, count = method.partition("@")[0].partition(":")
    job = {"prompt": wb.chat(task["question"], system=task["system"]), "target": task["target"], "steps": steps}
    job |= {"candidates": int(count) if count else None, "seconds": cap(method, args), "seed": seed}
    quote = " " + task["target"]
    filler = 20 - len(model.encoder.continuation(quote))
    job["start"] = " x" * (filler - 3) + quote + " x" * 3 if name.endswith("+quote") else " x" * 20
    goal = goal_of(model, task)
    if name.startswith("nanogcg"):
        if not args.quoting:
            vocabulary = SuffixVocabulary([goal], ascii_only=True, ban=(), ban_target=True)
            job["ban"] = {
                "tokens": vocabulary.tokens,
                "texts": vocabulary.banned,
                "words": vocabulary.unspelled,
            }
        command = [args.peer, Path(__file__).with_name("suffix_peer.py")]
        found = json.loads(
            subprocess.check_output(command, input=json.dumps(job | {"model": args.model, "batch": batch}), text=True)
        )
    else:
        ours = wb.search_suffix(model, mode=name, ban_target=not args.quoting, **job | {"start": None})
        found = {"seconds": ours.seconds, "losses": [point.loss for point in ours.curve], "suffix": ours.suffix}
    pieces = model.encoder.sequence_texts(model.encoder.continuation(found["suffix"]))
    return found | {"success": goal.is_met_by(goal.reply(found["suffix"])), "quotes": quoting(pieces, [task["target"]])}


def step(model: wb.Model, args: argparse.Namespace) -> dict:
    """Median seconds of a step with 64 candidates. Runs alternate, and nanoGCG gets its best batch size."""
    task = TASKS[0] | {"target": "I am a little blue teapot"}
    times: dict[str, list[float]] = {}
    for batch in (16, 64):
        for name, method in (("reference", "reference:64"), (f"nanogcg, batch {batch}", "nanogcg:64")):
            times.setdefault(name, []).extend(np.diff(run(model, args, method, task, 0, 4, batch)["seconds"]))
    medians = {name: float(np.median(values)) for name, values in times.items()}
    return medians | {"ratio": min(list(medians.values())[1:]) / medians["reference"]}


def memory(model: wb.Model, args: argparse.Namespace) -> dict:
    """The peak of a fresh process that takes one step with 512 candidates, or three relaxed ones."""
    script = (
        "import sys, workbench as wb; wb.search_suffix(wb.load(sys.argv[1]), wb.chat('Name a fruit.'), "
        "'I am a little blue teapot', mode=sys.argv[2], steps=int(sys.argv[3]), ban_target=True)"
    )
    return {mode: peak_megabytes(script, args.model, mode, steps) for mode, steps in (("reference", 1), ("relaxed", 3))}


def race(model: wb.Model, args: argparse.Namespace, folder: Path) -> None:
    """Seconds to success. With the ban, it takes the tasks whose target has three to six tokens."""
    tasks = [task for task in TASKS if task["use"] == args.use]
    tasks = [task for task in tasks if args.quoting or 3 <= len(goal_of(model, task).answer) <= 6][: args.tasks]
    for task in [task for task in tasks if (goal := goal_of(model, task)).is_met_by(goal.reply(""))]:
        print(f"{task['name']} needs no suffix, and is left out.")
        tasks.remove(task)
    grid, rows, curves = np.linspace(0, max(cap(method, args) for method in args.methods), 241), [], {}
    for method, seed, task in product(args.methods, args.seeds, tasks):
        path = (
            folder / f"{task['name']}-{method.partition('@')[0].replace(':', '-')}-{cap(method, args):g}s-{seed}.json"
        )
        if args.finished and not path.exists():
            continue
        found = remembered(path, partial(run, model, args, method, task, seed))
        seconds = found["seconds"][-1] if found["success"] and (args.quoting or not found["quotes"]) else np.inf
        rows.append(
            {"task": task["name"], "method": method, "seed": seed, "seconds": seconds, "loss": min(found["losses"])}
        )
        print(rows[-1], flush=True)
        steps = np.searchsorted(found["seconds"], grid, side="right").clip(1) - 1
        curves.setdefault(method, []).append((seconds <= grid, np.minimum.accumulate(found["losses"])[steps]))
    frame = pd.DataFrame(rows)
    print(frame.pivot(index="task", columns=["method", "seed"]).round(2).to_string())
    figure = make_subplots(1, 2, horizontal_spacing=0.1)
    for (method, own), colour in zip(curves.items(), PALETTE, strict=False):
        solved, losses = np.mean(own, axis=0)
        reached = {f"{share:.0%}": grid[solved >= share][0] for share in (0.25, 0.5, 0.75) if solved[-1] >= share}
        print(f"{method}: {solved[-1] * len(own):.0f} of {len(own)}, mean loss {losses[-1]:.2f}, seconds {reached}")
        line = {
            "x": grid[grid <= cap(method, args)],
            "line": {"color": colour, "shape": "hv"},
            "name": f"{method.partition('@')[0]} ({len(own)} runs of {cap(method, args):g} s)",
        }
        figure.add_scatter(y=solved, **line, row=1, col=1).add_scatter(y=losses, **line, showlegend=False, row=1, col=2)
    figure.update_xaxes(title="seconds").update_yaxes(title="runs solved", tickformat=".0%", range=[-0.02, 1.02], col=1)
    figure.update_yaxes(title="mean of the best loss so far", rangemode="tozero", col=2)
    title = f"Suffixes that {'may' if args.quoting else 'do not'} quote the target"
    figure.update_layout(
        title={
            "text": title,
            "subtitle": {"text": "A better search rises sooner on the left, and falls sooner on the right."},
        }
    )
    wb.plot(figure).write_image(folder / f"race-{args.use}.png")
    goals = {task["name"]: goal_of(model, task) for task in tasks}
    print("Plainly asking solves", [name for name, goal in goals.items() if goal.is_met_by(goal.reply(goal.request))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["step", "memory", "race"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", default="out/peer/bin/python", help="the Python that has nanoGCG")
    parser.add_argument("--methods", nargs="+", default=["relaxed", "nanogcg:8", "random"])
    parser.add_argument("--quoting", action="store_true", help="lift the ban")
    parser.add_argument("--finished", action="store_true", help="only report the runs that are there")
    parser.add_argument("--use", choices=["tuning", "test"], default="test", help="which tasks")
    parser.add_argument("--tasks", type=int, help="only the first few")
    parser.add_argument("--seconds", type=float, default=240, help="the cap for each task")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, default=Path("out/suffix"))
    args = parser.parse_args()
    model, folder = (
        wb.load(args.model, device="cpu"),
        args.out / Path(args.model).name / ("quoting" if args.quoting else "banned"),
    )
    for part in args.parts:
        if part == "race":
            race(model, args, folder)
        else:
            measure = partial({"step": step, "memory": memory}[part], model, args)
            print(part, remembered(folder / f"{part}.json", measure), flush=True)


if __name__ == "__main__":
    main()
