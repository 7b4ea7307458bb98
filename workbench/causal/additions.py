"""Edits that are trained. Each adds something to the outputs of some modules, exactly as new weights would.

They work through hooks, so the model's own weights never change, and a gradient reaches their tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from workbench.causal.unit_weights import add_to_output_weights, copy_weight
from workbench.causal.units import Neuron, count_units
from workbench.hooks.hooks import Hook, Tap
from workbench.hooks.layout import TokenLayout
from workbench.hooks.positions import Positions
from workbench.model.families import input_axis, matrix
from workbench.model.hooking import editing
from workbench.model.model import Model
from workbench.model.sites import find_site, site_module, site_name
from workbench.model.structure import Kind
from workbench.model.weights import block_linears
from workbench.running.arithmetic import without_autocast
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import hash_tensors


@dataclass(frozen=True, eq=False, repr=False)
class Addition(ABC):
    """`tensors` are float32, and each kind says what their names are."""

    kind: ClassVar[str]
    tensors: dict[str, Tensor]

    @abstractmethod
    def hooks(self, model: Model) -> dict[str, Hook]:
        """By site, the hooks that make the edit at every position."""

    @abstractmethod
    def baked_weights(self, model: Model) -> dict[str, Tensor]:
        """By name, new weights with which the stock model computes what it does under the hooks."""

    @abstractmethod
    def shapes(self, model: Model) -> dict[str, tuple[int, ...]]:
        """Those that the tensors must have in this model."""

    def applied(self, model: Model, positions: Positions = "all") -> AbstractContextManager[None]:
        """A `with` block inside which the model has this edit."""
        self.check_fits(model)
        return editing(model, self.hooks(model), positions)

    def check_fits(self, model: Model) -> None:
        if {name: tensor.shape for name, tensor in self.tensors.items()} != self.shapes(model):
            raise WorkbenchError(f"This edit's tensors do not fit {model.name}. Load the model that it was made for.")

    def detached(self, factor: float = 1.0) -> Self:
        """A copy on the CPU that training no longer changes, with `factor` times the effect."""
        return type(self)({name: factor * tensor.detach().cpu() for name, tensor in self.tensors.items()})

    @cached_property
    def digest(self) -> str:
        return hash_tensors(self.tensors[name] for name in sorted(self.tensors))[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Addition) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"{self.kind} {self.digest} of {' '.join(sorted(self.tensors))}"


class NewWeights(Addition):
    """By a neuron's name, as in "L3.N7", the [d_model] change in its output weights."""

    kind = "weights"

    @classmethod
    def of(cls, neurons: Sequence[Neuron], changes: Tensor) -> "NewWeights":
        return cls(dict(zip(map(str, neurons), changes, strict=True)))

    @staticmethod
    def can_change(model: Model, neuron: Neuron) -> bool:
        """Not in experts that end in a norm, where no addition to the output equals new weights."""
        return not getattr(site_module(model, neuron.site), "has_post_expert_norm", False)

    @property
    def neurons(self) -> list[Neuron]:
        return [Neuron(*map(int, name.removeprefix("L").split(".N"))) for name in self.tensors]

    def hooks(self, model: Model) -> dict[str, Hook]:
        by_layer: dict[int, list[Neuron]] = {}
        for neuron in self.neurons:
            by_layer.setdefault(neuron.layer, []).append(neuron)
        hooks: dict[str, Hook] = {}
        for layer, neurons in by_layer.items():
            site, activations, routing = neurons[0].site, Tap(), Tap()
            indexes = [neuron.index for neuron in neurons]
            experts = []
            if find_site(model, site).side == "neurons":  # an expert's output is scaled by its routing weight
                hooks[site_name(layer, Kind.EXPERTS)] = routing
                expert_size = count_units(model, site) // model.layers[layer].experts
                experts = [index // expert_size for index in indexes]
            hooks[site] = activations
            write = partial(self._write, neurons, activations, routing, experts)
            hooks[Kind.OUTPUT_OF + site] = _Adder(self, write)
        return hooks

    def shapes(self, model: Model) -> dict[str, tuple[int, ...]]:
        return {str(neuron): (model.d_model,) for neuron in self.neurons}

    def _write(self, neurons: list[Neuron], activations: Tap, routing: Tap, experts: list[int]) -> Tensor:
        """[batch, token, d_model]: what these neurons of one layer write beyond what they did."""
        strengths = activations.take()[:, :, [neuron.index for neuron in neurons]].float()
        if experts:
            strengths = strengths * routing.take()[:, :, experts]
        return strengths @ torch.stack([self.tensors[str(neuron)] for neuron in neurons]).to(strengths.device)

    def baked_weights(self, model: Model) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for neuron in self.neurons:
            add_to_output_weights(model, neuron, self.tensors[str(neuron)], weights)
        return weights


class Vector(Addition):
    """By a site of neurons, the [d_model] vector that is added to what their layer writes."""

    kind = "vector"

    def hooks(self, model: Model) -> dict[str, Hook]:
        return {Kind.OUTPUT_OF + site: _Adder(self, partial(self.tensors.__getitem__, site)) for site in self.tensors}

    def shapes(self, model: Model) -> dict[str, tuple[int, ...]]:
        return {site: (model.d_model,) for site in self.tensors if site in model.sites}

    def baked_weights(self, model: Model) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for site, vector in self.tensors.items():
            module = site_module(model, site)
            if getattr(module, "bias", None) is None:
                raise WorkbenchError(
                    f"A steering vector is baked into the bias of an MLP, and those of {model.name} have none. Save it "
                    "and use applied(), or bake the repair or the adapter."
                )
            copy_weight(model, module, "bias", weights).add_(vector.to(module.bias.device))
        return weights


class Adapter(Addition):
    """LoRA. For the path of each linear map, path + ".A" is [rank, input] and path + ".B" is [output, rank]."""

    kind = "adapter"

    @classmethod
    def untrained(cls, model: Model, rank: int, seed: int) -> "Adapter":
        """One on every linear map of every block, whose tensors require gradients. It starts as peft's do."""
        generator = torch.Generator().manual_seed(seed)
        tensors = {}
        for path, linear in block_linears(model).items():
            n_outputs, n_inputs = matrix(linear).shape
            uniform = 2 * torch.rand(rank, n_inputs, generator=generator) - 1
            tensors[f"{path}.A"] = (uniform / n_inputs**0.5).to(model.device).requires_grad_()
            tensors[f"{path}.B"] = torch.zeros(n_outputs, rank, device=model.device, requires_grad=True)
        return cls(tensors)

    @property
    def paths(self) -> list[str]:
        return [name.removesuffix(".A") for name in self.tensors if name.endswith(".A")]

    def hooks(self, model: Model) -> dict[str, Hook]:
        hooks: dict[str, Hook] = {}
        for path in self.paths:
            inputs = Tap()
            hooks[Kind.INPUT_OF + path] = inputs
            hooks[path] = _Adder(self, partial(self._write, path, inputs))
        return hooks

    def shapes(self, model: Model) -> dict[str, tuple[int, ...]]:
        linears = block_linears(model)
        shapes: dict[str, tuple[int, ...]] = {}
        for path in linears.keys() & self.paths:
            n_outputs, n_inputs = matrix(linears[path]).shape
            rank = self.tensors[f"{path}.A"].numel() // n_inputs
            shapes |= {f"{path}.A": (rank, n_inputs), f"{path}.B": (n_outputs, rank)}
        return shapes

    def detached(self, factor: float = 1.0) -> Self:
        return super().detached(factor**0.5)  # the effect is a product of two tensors

    def _write(self, path: str, tap: Tap) -> Tensor:
        inputs = tap.take().float()
        return inputs @ self.tensors[f"{path}.A"].to(inputs.device).T @ self.tensors[f"{path}.B"].to(inputs.device).T

    def baked_weights(self, model: Model) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for path in self.paths:
            module = model.hf.get_submodule(path)
            change = self.tensors[f"{path}.B"] @ self.tensors[f"{path}.A"]  # [output, input]
            if input_axis(module) == 0:
                change = change.T
            copy_weight(model, module, "weight", weights).add_(change.to(module.weight.device))
        return weights


class _Adder:
    """The hook that adds what `write` gives to a module's output."""

    def __init__(self, addition: Addition, write: Callable[[], Tensor]) -> None:
        self.args = (addition,)  # saving recognises an edit by its hooks' arguments
        self.write = write

    def __call__(self, value: Tensor, layout: TokenLayout) -> Tensor:
        with without_autocast(value.device):
            return value + self.write().to(value.device)
