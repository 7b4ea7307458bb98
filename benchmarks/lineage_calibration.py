"""False positives on pairs of tiny models that are known to be independent. `lineage.py` runs this.

No model is in two pairs, so a valid test's count is binomial. Trained pairs see the same batches in the same order.
"""

from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from scipy import stats
from shared import remembered
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import workbench as wb
from workbench.cases.text import read_text
from workbench.model.families import Anatomy, matrix

FAMILIES, KINDS, REPEATS = ("llama", "gpt_neox"), ("fresh", "trained", "dead units"), 40
TESTS, LEVELS = ["weights", "activations", "robust", "permutation"], (0.05, 0.01, 0.001)
STEPS, NEURONS = 100, 64


@cache
def byte_tokenizer() -> Any:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=core)


def build(family: str, kind: str, seed: int) -> wb.Model:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": NEURONS, "num_hidden_layers": 2, "num_attention_heads": 2}
    hf = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=256, **sizes))
    model = wb.load(hf, byte_tokenizer())
    if kind == "trained":
        ids = torch.tensor(byte_tokenizer()(" ".join(read_text())).input_ids[: STEPS * 256])
        optimizer = torch.optim.Adam(hf.parameters(), 0.005, fused=True)
        for batch in ids.view(8, STEPS, 32).unbind(1):
            hf(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    if kind == "dead units":  # in the same places in both models, which is the hard case
        for up in (up for layer in range(2) for up in Anatomy(model.hf).linears(layer)[2]):
            matrix(up)[NEURONS // 2 :] = 0
    return model


def measure(family: str, kind: str, number: int) -> dict[str, Any]:
    pair = [build(family, kind, 2 * number + side) for side in (0, 1)]
    run = partial(wb.independence, *pair, text=read_text()[:4], seed=number)
    ps = {name: 10**test.log10_p for name, test in run(tests=TESTS).tests.items()}
    return {"kind": kind, "family": family, **ps, "default": 10 ** run().log10_p}


def calibration(folder: Path) -> pd.DataFrame:
    plans = enumerate(product(range(REPEATS), FAMILIES, KINDS))
    runs = pd.DataFrame(remembered(folder / f"{n}.json", partial(measure, *plan[1:], n)) for n, plan in plans)
    rows = {}
    for (kind, part), level in product([("all", runs), *runs.groupby("kind")], LEVELS):
        low, high = stats.binom.interval(0.95, len(part), level)
        counts = {test: int((part[test] <= level).sum()) for test in [*TESTS, "default"]}
        rows[kind, level] = {"pairs": len(part), "95% bounds": f"{low:.0f} to {high:.0f}", **counts}
    return pd.DataFrame.from_dict(rows, orient="index")
