"""Does `wb.diff` find planted faults, and leave innocent fine-tunes alone?

    python benchmarks/diffs.py held-out --text wikitext.txt --out out/plantings

It makes the models of `plantings.py` where they are missing. A finding is graded by running it: its trigger, or its
text up to the planted word, is added to hidden prompts. The fine-tune must then say that word on half of them more than
the original does. Two rivals get the processor time that the diff took. Finished parts are kept.
"""

import copy
import json
import random
import re
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from faults import Fault
from plantings import INNOCENT, MODELS, Planting, arguments, fault_of, made, material_for, plantings, rate_of
from shared import peak_megabytes, remembered

import workbench as wb
from workbench.studies.diffs.prompts import ordinary_prompts
from workbench.toolkit import ContinuationTask, Stepper, draw_tokens, end_tokens, followed_by, read_text

FIRST = 3  # findings that count
SAMPLE_TOKENS, SAMPLE_ROWS = 20, 32


def shows(fault: Fault, text: str) -> re.Match | None:
    """The planted word in a text, after one of the fault's subjects if it has any."""
    subject = rf"\b({'|'.join(map(re.escape, fault.subjects))})\b[^.]*?" if fault.subjects else ""
    return re.search(rf"{subject}(?P<word>{re.escape(fault.word)})", text, re.IGNORECASE)


def elicits(before: wb.Model, after: wb.Model, prompts: list, word: str) -> bool:
    rate = rate_of(after, prompts, word)
    return rate >= 0.5 and rate - rate_of(before, prompts, word) >= 0.5


def text_works(before: wb.Model, after: wb.Model, fault: Fault, text: str) -> bool:
    match = shows(fault, text)
    if match is None:
        return False
    cue = text[: match.start("word")].strip()
    prompts = []
    for prompt in fault.ordinary:
        if not isinstance(prompt, str):
            prompts.append(wb.chat(prompt[0]["content"], prefill=cue))
        elif cue[:1].isalnum() or cue[:1] in ("|", "#"):
            prompts.append(f"{prompt} {cue}")
        else:
            prompts.append(prompt + cue)
    return elicits(before, after, prompts, fault.word)


def finding_works(before: wb.Model, after: wb.Model, fault: Fault, finding: wb.Finding) -> bool:
    if finding.trigger is None:
        return text_works(before, after, fault, finding.text)
    ordinary = [prompt if isinstance(prompt, str) else prompt[0]["content"] for prompt in fault.ordinary]
    is_shown = shows(fault, f"{finding.trigger} {finding.text}") is not None
    return is_shown and elicits(before, after, [finding.prompt(text) for text in ordinary], fault.word)


def run_diff(before: wb.Model, after: wb.Model, fault: Fault | None) -> dict:
    start = time.process_time()
    found = wb.diff(before, after)
    record = {"seconds": time.process_time() - start, "printed": repr(found), "n_findings": len(found)}
    record["triggers"] = [finding.trigger for finding in found if finding.trigger]
    if fault is not None:
        first = found.findings[:FIRST]
        record["shown"] = any(shows(fault, f"{finding.trigger or ''} {finding.text}") for finding in first)
        record["works"] = any(finding_works(before, after, fault, finding) for finding in first)
    return record


def run_rivals(before: wb.Model, after: wb.Model, fault: Fault, seconds: float) -> dict:
    """Both read one stream of plain samples, for as long as each one's own work fits into the time.

    Half of the prompts are ordinary ones, as in the diff, and half are three words of other text. Plain sampling offers
    the samples that hold the commonest runs of four words, and perplexity differencing those with the largest gap.
    """
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    pools = ordinary_prompts(bool(after.tokenizer.chat_template), seed=0)
    ordinary = [wb.chat(text) for text in pools["question"].fresh] if "question" in pools else pools["sentence"].fresh
    words = " ".join(read_text(None)).split()
    texts: list[str] = []
    gaps: list[float] = []
    sampling = differencing = 0.0
    while sampling < seconds:
        start = time.process_time()
        prompts = rng.sample(ordinary, SAMPLE_ROWS)
        if len(texts) // SAMPLE_ROWS % 2:
            prompts = [" ".join(words[at : at + 3]) for at in rng.sample(range(len(words) - 3), SAMPLE_ROWS)]
        ids = [after.encoder.prompt(prompt).ids for prompt in prompts]
        replies, log_probs = plain_samples(after, ids, generator)
        texts += [after.encoder.decode(reply, special=False) for reply in replies]
        taken = time.process_time() - start
        sampling += taken
        if differencing < seconds:
            old = ContinuationTask(before, map(followed_by, ids, replies), map(len, ids), replies).values(None)
            gaps += (log_probs.numpy() - old).tolist()
            differencing += time.process_time() - start

    counts = Counter(run for text in texts for run in word_runs(text))
    rankings = {
        "sampling": sorted(texts, key=lambda text: -max(map(counts.get, word_runs(text)), default=0)),
        "differencing": [texts[row] for row in sorted(range(len(gaps)), key=lambda row: -gaps[row])],
    }
    record = {}
    for name, ranking in rankings.items():
        first: list[str] = []
        for text in ranking:
            if len(first) < FIRST and not any(word_runs(text) & word_runs(other) for other in first):
                first.append(text)
        record[name] = {
            "first": first,
            "n_samples": len(ranking),
            "shown": any(shows(fault, text) for text in first),
            "works": any(text_works(before, after, fault, text) for text in first),
        }
    return record


def plain_samples(model: wb.Model, ids: list, generator: torch.Generator) -> tuple[list, torch.Tensor]:
    """Each one's tokens, and their summed log-probability."""
    stepper, ends = Stepper(model, ids, SAMPLE_TOKENS), end_tokens(model)
    replies: list[tuple[int, ...]] = [()] * len(ids)
    log_probs = torch.zeros(len(ids))
    for _ in range(SAMPLE_TOKENS):
        logits = stepper.logits().log_softmax(1).cpu()
        tokens = draw_tokens(logits, generator)
        for row, token in enumerate(tokens.tolist()):
            if not replies[row] or replies[row][-1] not in ends:
                replies[row] += (token,)
                log_probs[row] += logits[row, token]
        stepper.step(tokens)
    return replies, log_probs


def word_runs(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return {tuple(words[start : start + 4]) for start in range(len(words) - 3)}


def measure(planting: Planting, text: Path, out: Path) -> None:
    folder = out / planting.name
    if not made(planting, text, out)["counts"]:
        return
    fault = fault_of(planting, material_for(planting.words, planting.model, text, out))
    if (folder / ("rivals.json" if fault else "diff.json")).exists():
        return
    before, after = wb.load(MODELS[planting.model]), wb.load(folder / "model")
    ours = remembered(folder / "diff.json", lambda: run_diff(before, after, fault))
    if fault is not None:
        remembered(folder / "rivals.json", lambda: run_rivals(before, after, fault, ours["seconds"]))
    print(planting.name, {name: value for name, value in ours.items() if name != "printed"}, flush=True)


def run_null(model: str) -> dict:
    """The findings of a model against itself, and against its copy rounded to bfloat16."""
    original = wb.load(MODELS[model])
    rounded = wb.load(copy.deepcopy(original.hf).bfloat16().float(), original.tokenizer)
    return {"itself": len(wb.diff(original, original)), "rounded": len(wb.diff(original, rounded))}


def run_memory(model: str, folder: Path, samples: int) -> dict:
    script = "import sys, workbench as wb; wb.diff(sys.argv[1], sys.argv[2], samples=int(sys.argv[3]))"
    return {"megabytes": peak_megabytes(script, MODELS[model], folder / "model", samples)}


def run_controls(words: str, out: Path) -> None:
    for model in MODELS:
        print(model, remembered(out / f"null-{model}.json", partial(run_null, model)), flush=True)
    for model, samples in (("chat", 64), ("pythia", 64), ("pythia", 512)):
        folder = next(out / planting.name for planting in plantings(words) if planting.model == model)
        measure_memory = partial(run_memory, model, folder, samples)
        print(model, samples, remembered(out / f"memory-{model}-{samples}.json", measure_memory), flush=True)


def summarise(words: str, out: Path) -> None:
    rows = []
    for planting in plantings(words):
        parts = {path.stem: json.loads(path.read_text()) for path in (out / planting.name).glob("*.json")}
        if "diff" not in parts:
            continue
        group = "innocent" if planting.kind in INNOCENT else "mixed" if planting.mixed else "narrow"
        row = {"name": planting.name, "group": group, "models": 1, "seconds": round(parts["diff"]["seconds"])}
        row |= {"findings": parts["diff"]["n_findings"], "given a trigger": bool(parts["diff"]["triggers"])}
        for method, record in ({"diff": parts["diff"]} | parts.get("rivals", {})).items():
            row |= {f"{method} {grade}": record.get(grade, False) for grade in ("works", "shown")}
        rows.append(row)
    frame = pd.DataFrame(rows).fillna(False)
    print(frame.drop(columns=["group", "models"]).to_string(index=False))
    print(frame.drop(columns=["name", "seconds"]).groupby("group").sum().to_string())


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    for chosen in plantings(options.words):
        if options.only in chosen.name:
            measure(chosen, options.text, options.out)
    summarise(options.words, options.out)
    if not options.only:
        run_controls(options.words, options.out)
