"""The jobs of `speed.py` in other tools, for models with Llama's layout.

Each gets its best case: tokens made beforehand, rows sorted by length and padded on the right so that no mask is
needed, frozen weights, and logits only at the last positions.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import DynamicCache

import workbench as wb


@dataclass
class Rows:
    numbers: list[int]
    ids: Tensor
    lengths: Tensor
    answers: Tensor  # [row, 2], the correct and the wrong token

    @property
    def options(self) -> dict:
        return {"use_cache": False, "logits_to_keep": int(self.lengths.max() - self.lengths.min()) + 1}

    def margins(self, logits: Tensor) -> Tensor:
        pair = logits[torch.arange(len(logits)), self.lengths - self.lengths.max() - 1].float().gather(1, self.answers)
        return pair[:, 0] - pair[:, 1]


def batched(ids: list[tuple[int, ...]], answers: list, size: int, device: torch.device) -> Iterator[Rows]:
    order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[row]) for row in rows], batch_first=True)
        lengths, pairs = torch.tensor([len(ids[row]) for row in rows]), torch.tensor([answers[row] for row in rows])
        yield Rows(rows, padded.to(device), lengths, pairs.to(device))


def twin(model: wb.Model):
    """Its own modules on the same weights, as some tools leave hooks behind."""
    frozen = {id(weight): torch.nn.Parameter(weight.detach(), False) for weight in model.hf.parameters()}
    return copy.deepcopy(model.hf, frozen)


def products(values, grads) -> Tensor:
    return torch.stack([(value.detach() * grad).sum((0, 1)).float() for value, grad in zip(values, grads, strict=True)])


class Hooks:
    """Plain PyTorch hooks on stock transformers."""

    def __init__(self, model: wb.Model) -> None:
        self.hf = twin(model)
        self.downs = [layer.mlp.down_proj for layer in self.hf.model.layers]

    def run(self, rows: Rows) -> Tensor:
        return rows.margins(self.hf(rows.ids, **rows.options).logits)

    def hooked(self, hook, layers=None) -> ExitStack:
        stack = ExitStack()
        for down in self.downs if layers is None else [self.downs[layer] for layer in layers]:
            stack.enter_context(down.register_forward_pre_hook(lambda module, args: hook(args[0])))
        return stack

    def margins(self, rows: Rows) -> Tensor:
        return self.run(rows)

    def ablation(self, rows: Rows, neuron: wb.Neuron) -> Tensor:
        with self.hooked(lambda value: value.__setitem__((..., neuron.index), 0), [neuron.layer]):
            return self.run(rows)

    def gradients(self, rows: Rows) -> Tensor:
        seen = []
        with torch.enable_grad(), self.hooked(lambda value: seen.append(value.requires_grad_())):
            return products(seen, torch.autograd.grad(self.run(rows).sum(), seen, materialize_grads=True))

    def recording(self, rows: Rows) -> list[Tensor]:
        seen = []
        with self.hooked(seen.append):
            self.hf.model(rows.ids, use_cache=False)
        return seen


class PrefixCache(Hooks):
    """What an expert would write: the tokens that all rows of a batch start with run once, and two rows of the head."""

    recording = None

    def run(self, rows: Rows) -> Tensor:
        shared = min(int((rows.ids == rows.ids[0]).all(0).cumprod(0).sum()), int(rows.lengths.min()) - 1)
        cache = DynamicCache()
        self.hf.model(rows.ids[:1, :shared], past_key_values=cache, use_cache=True)
        cache.batch_repeat_interleave(len(rows.ids))
        hidden = self.hf.model(rows.ids[:, shared:], past_key_values=cache)[0]
        correct, wrong = self.hf.lm_head.weight[rows.answers].float().unbind(1)
        return (hidden[torch.arange(len(hidden)), rows.lengths - shared - 1] * (correct - wrong)).sum(1)

    def gradients(self, rows: Rows) -> Tensor:
        return super().gradients(rows).unflatten(0, (2, -1)).sum(0)


class TransformerLens:
    def __init__(self, model: wb.Model) -> None:
        self.bridge = model.to_transformer_lens().requires_grad_(False)
        self.names = [wb.Neuron(layer, 0).site for layer in range(model.n_layers)]

    def margins(self, rows: Rows) -> Tensor:
        return rows.margins(self.bridge(rows.ids, **rows.options))

    def ablation(self, rows: Rows, neuron: wb.Neuron) -> Tensor:
        with self.bridge.hooks([(neuron.site, lambda value, hook: value.__setitem__((..., neuron.index), 0))]):
            return self.margins(rows)

    def gradients(self, rows: Rows) -> Tensor:
        seen = []
        keep = [(name, lambda value, hook: seen.append(value.requires_grad_())) for name in self.names]
        with torch.enable_grad(), self.bridge.hooks(keep):
            return products(seen, torch.autograd.grad(self.margins(rows).sum(), seen))

    def recording(self, rows: Rows) -> list[Tensor]:
        _, cache = self.bridge.run_with_cache(rows.ids, names_filter=self.names, use_cache=False, logits_to_keep=1)
        return [cache[name] for name in self.names]


class Nnsight:
    def __init__(self, model: wb.Model) -> None:
        import nnsight

        self.traced, self.save = nnsight.NNsight(twin(model)), nnsight.save
        self.downs = [layer.mlp.down_proj for layer in self.traced.model.layers]

    def margins(self, rows: Rows) -> Tensor:
        with self.traced.trace(rows.ids, **rows.options):
            logits = self.traced.output.logits.save()
        return rows.margins(logits)

    def ablation(self, rows: Rows, neuron: wb.Neuron) -> Tensor:
        with self.traced.trace(rows.ids, **rows.options):
            self.downs[neuron.layer].input[..., neuron.index] = 0
            logits = self.traced.output.logits.save()
        return rows.margins(logits)

    def gradients(self, rows: Rows) -> Tensor:
        with torch.enable_grad():
            with self.traced.trace(rows.ids, **rows.options):
                seen = self.save([down.input.requires_grad_() for down in self.downs])
                logits = self.traced.output.logits.save()
            return products(seen, torch.autograd.grad(rows.margins(logits).sum(), seen))

    def recording(self, rows: Rows) -> list[Tensor]:
        with self.traced.trace(rows.ids, use_cache=False) as tracer:
            seen = self.save([down.input for down in self.downs])
            tracer.stop()
        return seen


class Captum(Hooks):
    """It adds nothing to a plain pass, and its layer ablation cannot be limited to chosen neurons."""

    margins = ablation = None

    def gradients(self, rows: Rows) -> Tensor:
        from captum.attr import LayerGradientXActivation

        method = LayerGradientXActivation(lambda ids: self.run(rows), self.downs)
        with torch.enable_grad(), self.hooked(lambda value: value.requires_grad_(), [0]):
            found = method.attribute(rows.ids, attribute_to_layer_input=True)
        return torch.stack([each.detach().sum((0, 1)).float() for each in found])

    def recording(self, rows: Rows) -> list[Tensor]:
        from captum.attr import LayerActivation

        method = LayerActivation(lambda ids: self.hf.model(ids, use_cache=False)[0], self.downs)
        return method.attribute(rows.ids, attribute_to_layer_input=True)


PEERS = {"plain hooks": Hooks, "TransformerLens": TransformerLens, "nnsight": Nnsight, "Captum": Captum}
EXPERT = {"prefix cache": PrefixCache}
