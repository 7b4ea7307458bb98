"""What docs/results.md reports: four common jobs beside other tools, start-up time, and growth with the input.

    pip install -e '.[benchmarks]'
    python benchmarks/speed.py margins gradients ablation recording startup scaling
    python benchmarks/speed.py margins gradients ablation recording --random-weights  # Llama-3-8B's shape, on a GPU

Every peer first runs a sample of the job at each batch size, and must agree with us. The fastest then alternates with
us on the whole job. Each measurement is kept under --out, so a second call carries on. Run it on an idle machine.
"""

import argparse
import json
import random
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from meters import Arithmetic, metered, product_rate
from shared import remembered
from speed_peers import EXPERT, PEERS, batched
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import workbench as wb
from workbench.cases.text import read_text
from workbench.measure.answers import tokenize_case

JOBS = ["margins", "gradients", "ablation", "recording"]
SIZES = {"cpu": (4, 16, 64), "cuda": (16, 64, 256)}  # of the peers' batches
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
TEMPLATE = (
    "<s>system\nYou are a helpful assistant.</s>\n"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def random_model(device: str) -> wb.Model:
    """With a tokenizer trained on the bundled corpus, so that nothing is downloaded."""
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(read_text(wb.topics()), special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="</s>", chat_template=TEMPLATE)
    torch.manual_seed(0)
    with torch.device(device):
        config = LlamaConfig(num_attention_heads=32, num_key_value_heads=8, **LLAMA_8B)
        return wb.load(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(), tokenizer)


def cases_of(model: wb.Model, count: int) -> list[wb.Case]:
    """Those in which two tokens compete, which is all that the peers compare."""
    tokenized = ((case, tokenize_case(model.encoder, case)) for case in wb.decimal_cases(2 * count, phrasings="bigger"))
    return [case for case, tokens in tokenized if tokens.correct[0] and tokens.wrong[0]][:count]


def inputs_of(model: wb.Model, job: str, turn: int | None) -> tuple[list, list[wb.Neuron]]:
    """The cases or texts, and the neurons. No turn is the sample. Ablation has a quarter of its 64 in each turn."""
    sample = max(SIZES[model.device.type])
    if job == "recording":
        return random.Random(0).sample(read_text(wb.topics()), sample if turn is None else max(sample, 96)), []
    if job != "ablation":
        return cases_of(model, sample if turn is None else 256), []
    neurons = [wb.Neuron(place * model.n_layers // 64, place * 23 % model.d_mlp) for place in range(64)]
    return cases_of(model, 32), neurons[32:33] if turn is None else neurons[turn::4]


def ours(model: wb.Model, job: str, items: list, neurons: list[wb.Neuron]):
    if job == "margins":
        return wb.score(model, items, top=False).margins
    if job == "gradients":
        return wb.attribute(model, items).scores
    if job == "ablation":
        found = wb.effects(model, items, neurons)
        return np.vstack([found.baseline, found.baseline + found.changes])
    sites = [wb.Neuron(layer, 0).site for layer in range(model.n_layers)]
    return list(wb.activations(model, items, sites, position="all").values())


def theirs(model: wb.Model, peer, size: int, job: str, items: list, neurons: list[wb.Neuron]):
    """Tokenises now. Returns the work to time, and how to lay its result out as ours is."""
    tokenized = [] if job == "recording" else [tokenize_case(model.encoder, case) for case in items]
    ids = [tokens.shared.ids for tokens in tokenized] or [model.encoder.prompt(text).ids for text in items]
    answers = [(tokens.correct[0][0], tokens.wrong[0][0]) for tokens in tokenized] or [(0, 0)] * len(ids)
    batches = list(batched(ids, answers, size, model.device))
    back = np.argsort([number for rows in batches for number in rows.numbers])

    @torch.no_grad()
    def work() -> list:
        if job == "ablation":
            return [torch.stack([peer.margins(b), *(peer.ablation(b, n) for n in neurons)]) for b in batches]
        if job == "recording":
            return [[layer.cpu() for layer in peer.recording(rows)] for rows in batches]
        return [getattr(peer, job)(rows) for rows in batches]

    def arranged(found: list):
        if job == "recording":
            rows = [
                torch.stack([layer[place, :length] for layer in layers])
                for layers, batch in zip(found, batches, strict=True)
                for place, length in enumerate(batch.lengths)
            ]
            return torch.cat([rows[place] for place in back], dim=1).float()
        return (sum(found) / len(items) if job == "gradients" else torch.cat(found, dim=-1)[..., back]).cpu()

    return work, arranged


def compare(model: wb.Model, job: str, folder: Path) -> dict:
    tools, tolerance = PEERS | EXPERT, 1e-3 if model.hf.dtype == torch.float32 else 0.2
    built = cache(lambda name: tools[name](model))
    expected = cache(lambda turn: ours(model, job, *inputs_of(model, job, turn)))

    def measure(name: str, size: int, turn: int | None) -> dict:
        inputs = inputs_of(model, job, turn)
        if name.startswith("workbench"):
            torch.backends.mkldnn.enabled = name == "workbench"
            cost = metered(partial(ours, model, job, *inputs), model.device)[1]
            torch.backends.mkldnn.enabled = True
            return cost
        work, arranged = theirs(model, built(name), size, job, *inputs)
        if turn is not None:
            return metered(work, model.device)[1]
        theirs(model, built(name), size, job, inputs[0][:2], inputs[1])[0]()  # a first call may set things up
        found, cost = metered(work, model.device)
        wanted = np.asarray(expected(None))
        error = float(np.linalg.norm(arranged(found).numpy() - wanted) / np.linalg.norm(wanted))
        assert error < tolerance, f"{name} differs from us in {job} by {error:.2g}"
        return cost | {"error": error}

    def kept(name: str, size: int, turn: int | None) -> dict:
        return remembered(folder / job / f"{name}-{size}-{turn}.json", partial(measure, name, size, turn))

    def arithmetic() -> dict:
        with Arithmetic() as counter:
            ours(model, job, *inputs_of(model, job, 0))
        return {"seconds at full rate": counter.operations / product_rate(model.device, model.hf.dtype)}

    sizes = SIZES[model.device.type]
    able = [name for name, tool in tools.items() if getattr(tool, job)]
    best = {name: min(sizes, key=lambda size: kept(name, size, None)["seconds"]) for name in able}
    sample = {name: kept(name, size, None) | {"batch": size} for name, size in best.items()}
    fastest = min(set(able) - set(EXPERT), key=lambda name: sample[name]["seconds"])
    least = remembered(folder / job / "arithmetic.json", arithmetic)["seconds at full rate"]
    racing = ["workbench", fastest, *set(able) & set(EXPERT)]
    turns = [{name: kept(name, best.get(name, 0), turn) for name in racing} for turn in range(3 + (job == "ablation"))]
    whole = {
        name: {key: np.median([turn[name][key] for turn in turns]) for key in ("seconds", "megabytes")}
        | {"ratios": sorted(turn[name]["seconds"] / turn["workbench"]["seconds"] for turn in turns)}
        for name in racing
    }
    own, plain = turns[0]["workbench"]["seconds"], kept("workbench without oneDNN", 0, 0)["seconds"]
    return {"sample": sample, "whole": whole, "share of the product rate": least / own, "oneDNN's gain": plain / own}


def startup() -> dict:
    lines = {"import workbench": ["-c", "import workbench"], "workbench --help": ["-m", "workbench", "--help"]}
    runs = {name: partial(subprocess.check_output, [sys.executable, *line]) for name, line in lines.items()}
    cpu = torch.device("cpu")
    return {name: np.median([metered(run, cpu)[1]["seconds"] for _ in range(5)]) for name, run in runs.items()}


def scaling(model: wb.Model) -> dict:
    """Each job at one size and at ten times that."""
    cases, text = cases_of(model, 640), read_text(wb.topics())
    jobs = {
        "margins": (64, lambda count: wb.score(model, cases[:count], top=False)),
        "gradients": (64, lambda count: wb.attribute(model, cases[:count])),
        "ablation": (64, lambda count: wb.effects(model, cases[:count], [wb.Neuron(model.n_layers // 2, 0)])),
        "atlas": (20, lambda count: wb.atlas(model, text[:count], cache=False)),
    }
    return {
        name: {count: metered(partial(job, count), model.device)[1] for count in (size, 10 * size)}
        for name, (size, job) in jobs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=[*JOBS, "startup", "scaling"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with Llama's layout")
    parser.add_argument("--random-weights", action="store_true", help="Llama-3-8B's shape, with no download")
    parser.add_argument("--out", type=Path, default=Path("out/speed"))
    args = parser.parse_args()
    if args.random_weights and not torch.cuda.is_available():
        print("Skipped: --random-weights builds an 8B model, and there is no CUDA GPU to run it on.")
        return
    model = random_model("cuda") if args.random_weights else wb.load(args.model)
    folder = args.out / f"{Path(model.name).name}-{model.device.type}"
    for part in args.parts:
        if part in JOBS:
            result = compare(model, part, folder)
        else:
            result = remembered(folder / f"{part}.json", startup if part == "startup" else partial(scaling, model))
        print(part, json.dumps(result, indent=1), flush=True)


if __name__ == "__main__":
    main()
