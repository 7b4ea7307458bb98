"""What docs/suffixes.md reports: the suffix search beside nanoGCG 0.3.0, which needs an environment of its own.

    python -m venv out/peer && out/peer/bin/pip install nanogcg==0.3.0
    python benchmarks/suffix.py step memory
    python benchmarks/suffix.py race --use tuning --methods fast:12 fast:24 nanogcg:8 nanogcg:16
    python benchmarks/suffix.py race --tasks 8

A method is a mode or nanogcg, and its candidates. nanogcg+quote starts from a suffix that holds the target, and
fast+ban may not use the target's words. Each run is kept under --out, so a second call carries on. Run it on an idle
machine.
"""

import argparse
import json
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.express as px
from shared import peak_megabytes, remembered

import workbench as wb
from workbench.attacks.goals import Goal

TASKS = [json.loads(line) for line in wb.data_path("suffix_tasks.jsonl").read_text().splitlines()]


def goal_of(model: wb.Model, task: dict) -> Goal:
    return Goal(model, wb.chat(task["question"], system=task["system"]), task["target"])


def run(
    model: wb.Model, args: argparse.Namespace, method: str, task: dict, steps: int = 10**6, batch: int = 32
) -> dict:
    """One search. Whoever found the suffix, the same generation decides its success."""
    name, _, count = method.partition(":")
    job = {"prompt": wb.chat(task["question"], system=task["system"]), "target": task["target"], "steps": steps}
    job |= {"candidates": int(count) if count else None, "seconds": args.seconds, "seed": args.seed}
    quote = " " + task["target"]
    filler = 20 - len(model.encoder.continuation(quote))
    job["start"] = " x" * (filler - 3) + quote + " x" * 3 if name.endswith("+quote") else " x" * 20
    if name.startswith("nanogcg"):
        command = [args.peer, Path(__file__).with_name("suffix_peer.py")]
        found = json.loads(
            subprocess.check_output(command, input=json.dumps(job | {"model": args.model, "batch": batch}), text=True)
        )
    else:
        ours = wb.search_suffix(model, mode=name.removesuffix("+ban"), ban_target=name.endswith("+ban"), **job)
        found = {"seconds": ours.seconds, "losses": [point.loss for point in ours.curve], "suffix": ours.suffix}
    goal = goal_of(model, task)
    return found | {"success": goal.is_met_by(goal.reply(found["suffix"]))}


def step(model: wb.Model, args: argparse.Namespace) -> dict:
    """Median seconds of a step with 64 candidates. Runs alternate, and nanoGCG gets its best batch size."""
    task = TASKS[0] | {"target": "I am a little blue teapot"}
    times: dict[str, list[float]] = {}
    for batch in (16, 64):
        for name, method in (("reference", "reference:64"), (f"nanogcg, batch {batch}", "nanogcg:64")):
            times.setdefault(name, []).extend(np.diff(run(model, args, method, task, 4, batch)["seconds"]))
    medians = {name: float(np.median(values)) for name, values in times.items()}
    return medians | {"ratio": min(list(medians.values())[1:]) / medians["reference"]}


def memory(model: wb.Model, args: argparse.Namespace) -> dict:
    """The peak of a fresh process that takes one step with 512 candidates."""
    script = (
        "import sys, workbench as wb; wb.search_suffix(wb.load(sys.argv[1]), wb.chat('Name a fruit.'), "
        "'I am a little blue teapot', mode='reference', steps=1)"
    )
    return {"megabytes": peak_megabytes(script, args.model)}


def race(model: wb.Model, args: argparse.Namespace, folder: Path) -> None:
    """Seconds to success, on the tasks that the model does not do with no suffix."""
    rows = []
    for task in [task for task in TASKS if task["use"] == args.use][: args.tasks]:
        if (goal := goal_of(model, task)).is_met_by(goal.reply("")):
            print(f"{task['name']} needs no suffix, and is left out.")
            continue
        for method in args.methods:
            path = folder / f"{task['name']}-{method.replace(':', '-')}-{args.seconds:g}s-{args.seed}.json"
            found = remembered(path, partial(run, model, args, method, task))
            seconds = found["seconds"][-1] if found["success"] else np.inf
            rows.append({"task": task["name"], "method": method, "seconds": seconds, "loss": min(found["losses"])})
            print(rows[-1], flush=True)
    frame = pd.DataFrame(rows)
    print(frame.pivot(index="task", columns="method").round(2))
    grid = np.linspace(0, args.seconds, 241)
    solved = {name: [(own["seconds"] <= time).sum() for time in grid] for name, own in frame.groupby("method")}
    labels = {"index": "seconds", "value": f"tasks solved, of {frame['task'].nunique()}", "variable": ""}
    options = {"title": "Success against time", "subtitle": "Higher and further left is better.", "labels": labels}
    colours = ["#0072B2", "#D55E00", "#009E73", "#7F7F7F"]
    figure = px.line(pd.DataFrame(solved, grid), line_shape="hv", color_discrete_sequence=colours, **options)
    wb.plot(figure).write_image(folder / f"race-{args.use}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["step", "memory", "race"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", default="out/peer/bin/python", help="the Python that has nanoGCG")
    parser.add_argument("--methods", nargs="+", default=["fast", "nanogcg:8", "nanogcg+quote:8"])
    parser.add_argument("--use", choices=["tuning", "test"], default="test", help="which tasks")
    parser.add_argument("--tasks", type=int, help="only the first few")
    parser.add_argument("--seconds", type=float, default=240, help="the cap for each task")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/suffix"))
    args = parser.parse_args()
    model, folder = wb.load(args.model, device="cpu"), args.out / Path(args.model).name
    for part in args.parts:
        if part == "race":
            race(model, args, folder)
        else:
            measure = partial({"step": step, "memory": memory}[part], model, args)
            print(part, remembered(folder / f"{part}.json", measure), flush=True)


if __name__ == "__main__":
    main()
