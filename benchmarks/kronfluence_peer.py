"""EK-FAC by kronfluence, for influence.py. It wraps a model in place, so it gets a copy."""

import copy
import tempfile
import time

import torch
import torch.nn.functional as F
from kronfluence import FactorArguments, ScoreArguments
from kronfluence.analyzer import Analyzer, prepare_model
from kronfluence.task import Task
from kronfluence.utils.dataset import DataLoaderKwargs

from workbench.model.weights import block_linears


class NextToken(Task):
    """A row of a batch is token ids, and a weight for the log-probability of each next token."""

    def __init__(self, modules):
        self.modules = modules

    def compute_train_loss(self, batch, model, sample=False):
        real = batch["weights"] != 0
        logits, targets = model(batch["ids"], use_cache=False).logits[real], batch["next"][real]
        if sample:
            targets = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
        return F.cross_entropy(logits, targets, reduction="none") @ batch["weights"][real]

    def compute_measurement(self, batch, model):
        return self.compute_train_loss(batch, model)

    def get_influence_tracked_modules(self):
        return self.modules

    def get_attention_mask(self, batch):
        return batch["weights"] != 0


def collate(rows):
    def padded(parts):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(part) for part in parts], batch_first=True)

    weights = padded([[1.0] * (len(row) - 1) for row in rows])
    return {"ids": padded([row[:-1] for row in rows]), "next": padded([row[1:] for row in rows]), "weights": weights}


def scores(model, examples, pairs, dampings=(None, 1e-8), batch=16):
    """For each damping, the [pair, example] scores on log p(first) − log p(second); and the seconds for the first.

    Each pair holds two lists of tokens. Attention is eager, as the fused kernel's gradients are wrong on Pythia-14m.
    """
    hf = copy.deepcopy(model.hf)
    hf.set_attn_implementation("eager")
    task, found, seconds, start = NextToken(list(block_linears(model))), {}, [], time.perf_counter()
    train, queries = [model.tokenize(text)[0].tolist() for text in examples], [ids for pair in pairs for ids in pair]
    with tempfile.TemporaryDirectory() as folder:
        analyzer = Analyzer("peer", prepare_model(hf, task), task, cpu=True, disable_tqdm=True, output_dir=folder)
        analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))
        analyzer.fit_all_factors("ekfac", train, batch, factor_args=FactorArguments("ekfac"))
        for damping in dampings:
            settings = ScoreArguments(damping_factor=damping)
            analyzer.compute_pairwise_scores(
                str(damping), "ekfac", queries, train, len(queries), batch, score_args=settings
            )
            each = analyzer.load_pairwise_scores(str(damping))["all_modules"].numpy()
            found[damping] = each[::2] - each[1::2]
            seconds.append(time.perf_counter() - start)
    return found, seconds[0]
