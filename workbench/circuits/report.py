"""A circuit with its evidence, and its file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, FiniteFloat

from workbench.causal.units import Expert, Feature, Head, Neuron, Unit
from workbench.circuits.explanations import Explanations
from workbench.circuits.faithfulness import Point
from workbench.circuits.graph import Edge, Node
from workbench.circuits.viewer import viewer_graph
from workbench.support.errors import WorkbenchError
from workbench.support.formats import Format, Schema
from workbench.support.results import Result, table, to_plain
from workbench.support.storage import PathLike, as_path, write_json

_UNITS: dict[str, type[Unit]] = {kind.kind: kind for kind in (Neuron, Head, Expert, Feature)}
_Count = Annotated[int, Field(ge=0)]


class _Unit(Schema):
    kind: str = Neuron.kind
    layer: _Count
    index: _Count
    at: str | None = None


class _Node(Schema):
    part: _Unit | str
    layer: Annotated[int, Field(ge=-1)]
    position: _Count
    effect: FiniteFloat


class _Edge(Schema):
    source: _Unit | str
    target: _Unit | str
    weight: FiniteFloat
    via: str


class _Point(Schema):
    size: _Count
    faithfulness: FiniteFloat | None  # since version 2, all are null if they could not be measured
    faithfulness_low: FiniteFloat | None
    faithfulness_high: FiniteFloat | None
    error: FiniteFloat | None
    completeness: FiniteFloat | None
    random: FiniteFloat | None


class _Stored(Schema):
    model: str
    kinds: list[str]
    size: _Count
    nodes: Annotated[list[_Node], Field(min_length=1)]
    edges: list[_Edge]
    tokens: list[str]
    curve: list[_Point]
    prompts: Annotated[list[str], Field(min_length=1)]
    full: list[FiniteFloat]
    empty: list[FiniteFloat]
    alone: list[FiniteFloat]
    n_means: _Count
    n_searched: _Count
    notes: list[str]


FORMAT = Format("workbench.circuit", 2, _Stored, "a circuit", "Give a file that Circuit.save wrote.", older=(1,))


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Result):
    """What `wb.circuit` found. The arrays hold the margin, or the metric, of each held-out case."""

    model: str
    kinds: list[str]  # what its components are
    size: int
    nodes: list[Node]
    edges: list[Edge]
    tokens: list[str]  # the cases lined up, with an example of each position's token
    curve: list[Point]
    prompts: list[str]  # of the held-out cases
    full: np.ndarray  # the whole model
    empty: np.ndarray  # every component replaced
    alone: np.ndarray  # everything outside the circuit replaced
    n_means: int  # the cases that have no counterfactual
    n_searched: int
    notes: list[str]
    _derived = ("faithfulness", "completeness")

    @property
    def units(self) -> list[Unit]:
        """The most important first. In a circuit of edges, these are the heads that they join."""
        return [node.part for node in self.nodes if isinstance(node.part, Unit)]

    @property
    def faithfulness(self) -> float:
        """(circuit − empty) / (full − empty), on the held-out cases' means. Above 1 is an error, as below 1 is.

        It is NaN if the gap between full and empty is not clear.
        """
        return self._point.faithfulness

    @property
    def completeness(self) -> float:
        """The same with only the circuit replaced. It is 0 if nothing else can do the circuit's work."""
        return self._point.completeness

    @property
    def errors(self) -> np.ndarray:
        """[case]: the circuit's distance from the whole model, as a share of the mean gap. Positive overshoots."""
        if np.isnan(self.faithfulness):
            return np.full(len(self.full), np.nan)
        return np.asarray((self.alone - self.full) / (self.full - self.empty).mean())

    @property
    def _point(self) -> Point:
        return next(point for point in self.curve if point.size == self.size)

    def to_frame(self) -> pd.DataFrame:
        """The curve over sizes."""
        return pd.DataFrame(self.curve)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """It has version 1 where that holds it, so that earlier releases open it."""
        header = FORMAT.header if np.isnan(self.faithfulness) else FORMAT.header | {"version": 1}
        return write_json(path, header | self.to_dict(), overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike) -> "Circuit":
        stored = FORMAT.read(path := as_path(path))
        try:
            nodes = [Node(_part(each.part), each.layer, each.position, each.effect) for each in stored.nodes]
            edges = [Edge(_part(each.source), _part(each.target), each.weight, each.via) for each in stored.edges]
        except (WorkbenchError, KeyError, TypeError) as error:
            raise FORMAT.damaged(path, f"it names an unknown unit: {error}") from error
        parts, arrays = (
            {node.part for node in nodes},
            {name: getattr(stored, name) for name in ("full", "empty", "alone")},
        )
        for broken, problem in (
            (any(not {edge.source, edge.target} <= parts for edge in edges), "an edge joins no node"),
            (any(node.position >= len(stored.tokens) for node in nodes), "a node lies past the last token"),
            (stored.size not in [point.size for point in stored.curve], "its curve lacks its own size"),
            (any(len(each) != len(stored.prompts) for each in arrays.values()), "its cases differ in number"),
        ):
            if broken:
                raise FORMAT.damaged(path, problem)
        curve = []
        for each in stored.curve:
            values = [getattr(each, name) for name in Point._fields]
            curve.append(Point.unmeasured(each.size) if None in values else Point(*values))
        given: dict[str, Any] = {name: getattr(stored, name) for name in _Stored.model_fields}
        given |= {"nodes": nodes, "edges": edges, "curve": curve} | {
            name: np.array(own) for name, own in arrays.items()
        }
        return cls(**given)

    def export(self, path: PathLike, *, explanations: Explanations | None = None, overwrite: bool = False) -> Path:
        """Write the JSON that the graph viewers of circuit-tracer and Neuronpedia read, with `wb.explain`'s labels."""
        slug = re.sub(r"[^\w-]+", "-", as_path(path).stem)
        if not isinstance(explanations, Explanations | None):
            raise WorkbenchError(f"explanations must be the result of wb.explain, not {explanations!r:.80}.")
        labels = {each.unit: each.label for each in explanations or ()}
        graph = viewer_graph(slug, self.model, self.tokens, self.nodes, self.edges, labels, float(self.full.mean()))
        return write_json(path, to_plain(graph), overwrite=overwrite)

    def __repr__(self) -> str:
        point, total = self._point, self.n_searched + len(self.prompts)
        outside = "their values on the counterfactual" if self.n_means < total else "their means, position by position"
        if self.n_means:
            outside += f"; {self.n_means} of the {total} cases have no counterfactual, and use means"
        leaders = f"It leads with {' '.join(str(node.part) for node in self.nodes[:10])}."
        if np.isnan(point.faithfulness):
            return "\n".join([f"An untested circuit of {self.size} {' and '.join(self.kinds)}.", *self.notes, leaders])
        shown = self.to_frame().drop(columns=["faithfulness_low", "faithfulness_high"]).round(2)
        return "\n".join(
            [
                f"A circuit of {self.size} {' and '.join(self.kinds)}, found on {self.n_searched} cases. On "
                f"{len(self.prompts)} held-out ones, its faithfulness is {point.faithfulness:.2f} "
                f"[{point.faithfulness_low:.2f}, {point.faithfulness_high:.2f}], where 1 is right; a random circuit's "
                f"is {point.random:.2f}. Without it, {point.completeness:.2f} of the behaviour is left.",
                f"The mean is {self.full.mean():+.3f} with the whole model, {self.alone.mean():+.3f} with the circuit "
                f"and {self.empty.mean():+.3f} with neither. The others take {outside}.",
                *self.notes,
                table(shown),
                leaders,
            ]
        )


def _part(stored: _Unit | str) -> Unit | str:
    if isinstance(stored, str):
        return stored
    return _UNITS[stored.kind](stored.layer, stored.index, *filter(None, [stored.at]))
