"""A circuit's nodes and edges."""

from typing import NamedTuple

from workbench.causal.units import Unit


class Node(NamedTuple):
    part: Unit | str  # a unit, or "embedding", an MLP such as "L3.MLP", or "logits"
    layer: int  # −1 for the embedding, and the number of layers for the logits
    position: int  # in the circuit's `tokens`: where it acts most
    effect: float  # an estimate of what it adds to the margin


class Edge(NamedTuple):
    source: Unit | str
    target: Unit | str
    weight: float  # an estimate of what it adds to the margin
    via: str = ""  # in a circuit of edges, the input of a head: "q", "k" or "v"
