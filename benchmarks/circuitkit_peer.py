"""EAP-IG's edge scores by circuitkit 0.2, for `circuits.py speed`. It runs in an environment of its own.

python -m venv peer && peer/bin/pip install circuitkit==0.2.0
"""

import json
import sys
import time
from pathlib import Path

import torch
from circuitkit.backends.eap.attribute import attribute
from circuitkit.backends.eap.graph import Graph
from transformer_lens import HookedTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "openai-community/gpt2"


def main(rows, out):
    """`rows` holds each case's prompt, counterfactual and two answers."""
    parts = {"hf_model": AutoModelForCausalLM.from_pretrained(NAME), "tokenizer": AutoTokenizer.from_pretrained(NAME)}
    model = HookedTransformer.from_pretrained_no_processing("gpt2", device="cpu", default_prepend_bos=False, **parts)
    model.cfg.use_attn_result = model.cfg.use_split_qkv_input = model.cfg.use_hook_mlp_in = True
    for name, weight in model.named_parameters():
        weight.requires_grad_(name == "pos_embed.W_pos")  # its best setting: no other weight's gradient is needed

    def margin(logits, clean_logits, lengths, answers):
        good, bad = logits[torch.arange(len(logits)), lengths - 1].gather(1, answers).T
        return (good - bad).sum()

    class Loader(list):
        templated = True  # so that it adds no BOS

    seconds = {}
    for size in (4, 8, 16, 32):
        groups = [list(zip(*rows[at : at + size], strict=True)) for at in range(0, len(rows), size)]
        loader = Loader((list(one), list(two), torch.tensor(answers)) for one, two, answers in groups)
        graph, start = Graph.from_model(model), time.perf_counter()
        attribute(model, graph, loader, margin, method="EAP-IG-inputs", ig_steps=5, quiet=True)
        seconds[size] = time.perf_counter() - start
    scores = {name: float(edge.score) / len(rows) for name, edge in graph.edges.items()}
    out.write_text(json.dumps({"seconds": seconds, "scores": scores}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
