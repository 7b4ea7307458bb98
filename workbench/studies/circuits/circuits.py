"""What `wb.circuit` returns, and the two kinds of file that it writes: our own, and that of circuit-tracer's viewer."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field, FiniteFloat
from scipy.special import expit

from workbench import Expert, Feature, Head, Neuron, WorkbenchError
from workbench.studies.circuits.explanations import Explanations
from workbench.studies.circuits.paths import EMBEDDING, LOGITS
from workbench.toolkit import Format, PathLike, Result, Schema, Unit, as_path, table, write_json


class CircuitNode(NamedTuple):
    """A part of a circuit, and where it acts."""

    part: Unit | str  # a unit, or "embedding", an MLP such as "L3.MLP", or "logits"
    layer: int  # −1 for the embedding, and the number of layers for the logits
    position: int  # in the circuit's `tokens`: where it acts most
    effect: float  # an estimate of what it adds to the margin


class CircuitEdge(NamedTuple):
    """What one part of a circuit passes to a later one."""

    source: Unit | str
    target: Unit | str
    weight: float  # an estimate of what it adds to the margin
    via: str = ""  # in a circuit of edges, the input of a head: "q", "k" or "v"


class FaithfulnessPoint(NamedTuple):
    """One size of circuit. Each value is a share of the gap between the whole model and the empty circuit."""

    size: int
    faithfulness: float  # what is left with only the circuit; 1 is right
    faithfulness_low: float  # the ends of its 95% interval
    faithfulness_high: float
    error: float  # the mean distance of a case from the whole model, in either direction
    completeness: float  # what is left with only the circuit replaced; 0 is right
    random: float  # the faithfulness of a random circuit with as many components at each site

    @classmethod
    def unmeasured(cls, size: int) -> "FaithfulnessPoint":
        """A share of a gap that is not there has no value."""
        return cls(size, **dict.fromkeys(cls._fields[1:], np.nan))


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Result):
    """What `wb.circuit` found, with its test on held-out cases.

    Attributes:
        units: Its units, the most important first. For edges, the heads that they join.
        faithfulness: (alone − empty) / (full − empty); 1 is right. NaN without a clear gap.
        completeness: The same with only the circuit replaced; 0 is right.
        errors: [case], alone − full as a share of the mean gap.
        curve: By `.size`: `.faithfulness`, `.faithfulness_low`, `.faithfulness_high`, `.error`, `.completeness` and
            `.random`.
        nodes: Each has `.part`, `.layer`, `.position` and `.effect`.
        edges: Each has `.source`, `.target`, `.weight` and `.via`.
        tokens: An example of the token at each position.
        prompts: Those of the held-out cases.
        full, empty, alone: [case], the margin with the whole model, no component, and the circuit.
        model, kinds, size: The model's name, the kinds of component, and their number.
        n_searched, n_means: How many cases found it, and how many had no counterfactual.
        notes: What makes the test mean less than it seems to.
        save, load: Write it as JSON, and read it without the model.
        export: Writes the JSON of circuit-tracer's graph viewer.
    """

    model: str
    kinds: list[str]
    size: int
    nodes: list[CircuitNode]
    edges: list[CircuitEdge]
    tokens: list[str]
    curve: list[FaithfulnessPoint]
    prompts: list[str]
    full: np.ndarray
    empty: np.ndarray
    alone: np.ndarray
    n_means: int
    n_searched: int
    notes: list[str]
    _derived = ("faithfulness", "completeness")

    @property
    def units(self) -> list[Unit]:
        return [node.part for node in self.nodes if isinstance(node.part, Unit)]

    @property
    def faithfulness(self) -> float:
        return self._point.faithfulness

    @property
    def completeness(self) -> float:
        return self._point.completeness

    @property
    def errors(self) -> np.ndarray:
        if np.isnan(self.faithfulness):
            return np.full(len(self.full), np.nan)
        return np.asarray((self.alone - self.full) / (self.full - self.empty).mean())

    @property
    def _point(self) -> FaithfulnessPoint:
        return next(point for point in self.curve if point.size == self.size)

    def to_frame(self) -> pd.DataFrame:
        """The curve over sizes."""
        return pd.DataFrame(self.curve)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Writes the circuit as JSON, and returns the path."""
        version = 2 if np.isnan(self.faithfulness) else 1  # only version 2 can hold a curve of nulls
        return write_json(path, FORMAT.header | {"version": version} | self.to_dict(), overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike) -> "Circuit":
        """Reads a file that `save` wrote, and returns its circuit."""
        return _read_circuit(as_path(path))

    def export(self, path: PathLike, *, explanations: Explanations | None = None, overwrite: bool = False) -> Path:
        """Writes the JSON that the graph viewers of circuit-tracer and Neuronpedia read, with the labels of
        `wb.explain`, and returns the path.
        """
        if not isinstance(explanations, Explanations | None):
            raise WorkbenchError(f"explanations must be the result of wb.explain, not {explanations!r:.80}.")
        slug = re.sub(r"[^\w-]+", "-", as_path(path).stem)
        return write_json(path, _viewer_graph(self, slug, explanations), overwrite=overwrite)

    def __repr__(self) -> str:
        point = self._point
        components = f"{self.size} {' and '.join(self.kinds)}"
        leaders = f"It leads with {' '.join(str(node.part) for node in self.nodes[:10])}."
        if np.isnan(point.faithfulness):
            return "\n".join([f"An untested circuit of {components}.", *self.notes, leaders])

        test = (
            f"A circuit of {components}, found on {self.n_searched} cases. On "
            f"{len(self.prompts)} held-out ones, its faithfulness is {point.faithfulness:.2f} "
            f"[{point.faithfulness_low:.2f}, {point.faithfulness_high:.2f}], where 1 is right; a random circuit's "
            f"is {point.random:.2f}. Without it, {point.completeness:.2f} of the behaviour is left."
        )
        means = (
            f"The mean is {self.full.mean():+.3f} with the whole model, {self.alone.mean():+.3f} with the circuit "
            f"and {self.empty.mean():+.3f} with neither. The others take {self._describe_references()}."
        )
        curve = self.to_frame().drop(columns=["faithfulness_low", "faithfulness_high"]).round(2)
        return "\n".join([test, means, *self.notes, table(curve), leaders])

    def _describe_references(self) -> str:
        n_cases = self.n_searched + len(self.prompts)
        text = "their values on the counterfactual" if self.n_means < n_cases else "their means, position by position"
        if self.n_means:
            text += f"; {self.n_means} of the {n_cases} cases have no counterfactual, and use means"
        return text


# Our own file

_Count = Annotated[int, Field(ge=0)]
_UNIT_TYPES: dict[str, Any] = {unit_type.kind: unit_type for unit_type in (Neuron, Head, Expert, Feature)}


class _StoredPart(Schema):
    kind: str = Neuron.kind
    layer: _Count
    index: _Count
    at: str | None = None  # only a feature has it


class _StoredNode(Schema):
    part: _StoredPart | str
    layer: Annotated[int, Field(ge=-1)]
    position: _Count
    effect: FiniteFloat


class _StoredEdge(Schema):
    source: _StoredPart | str
    target: _StoredPart | str
    weight: FiniteFloat
    via: str


class _StoredFaithfulness(Schema):
    size: _Count
    faithfulness: FiniteFloat | None  # in version 2, all are null if they could not be measured
    faithfulness_low: FiniteFloat | None
    faithfulness_high: FiniteFloat | None
    error: FiniteFloat | None
    completeness: FiniteFloat | None
    random: FiniteFloat | None


class _StoredCircuit(Schema):
    model: str
    kinds: list[str]
    size: _Count
    nodes: Annotated[list[_StoredNode], Field(min_length=1)]
    edges: list[_StoredEdge]
    tokens: list[str]
    curve: list[_StoredFaithfulness]
    prompts: Annotated[list[str], Field(min_length=1)]
    full: list[FiniteFloat]
    empty: list[FiniteFloat]
    alone: list[FiniteFloat]
    n_means: _Count
    n_searched: _Count
    notes: list[str]


FORMAT = Format("workbench.circuit", 2, _StoredCircuit, "a circuit", "Give a file that Circuit.save wrote.", older=(1,))


def _read_circuit(path: Path) -> Circuit:
    stored = FORMAT.read(path)
    nodes, edges = [], []
    try:
        for node in stored.nodes:
            nodes.append(CircuitNode(_read_part(node.part), node.layer, node.position, node.effect))
        for edge in stored.edges:
            edges.append(CircuitEdge(_read_part(edge.source), _read_part(edge.target), edge.weight, edge.via))
    except (WorkbenchError, KeyError, TypeError) as error:
        raise FORMAT.damaged(path, f"it names an unknown unit: {error}") from error

    parts = {node.part for node in nodes}
    if any(edge.source not in parts or edge.target not in parts for edge in edges):
        raise FORMAT.damaged(path, "an edge joins no node")
    if any(node.position >= len(stored.tokens) for node in nodes):
        raise FORMAT.damaged(path, "a node lies past the last token")
    if stored.size not in [point.size for point in stored.curve]:
        raise FORMAT.damaged(path, "its curve lacks its own size")
    if not len(stored.prompts) == len(stored.full) == len(stored.empty) == len(stored.alone):
        raise FORMAT.damaged(path, "its cases differ in number")

    return Circuit(
        model=stored.model,
        kinds=stored.kinds,
        size=stored.size,
        nodes=nodes,
        edges=edges,
        tokens=stored.tokens,
        curve=[_read_point(point) for point in stored.curve],
        prompts=stored.prompts,
        full=np.array(stored.full),
        empty=np.array(stored.empty),
        alone=np.array(stored.alone),
        n_means=stored.n_means,
        n_searched=stored.n_searched,
        notes=stored.notes,
    )


def _read_part(stored: _StoredPart | str) -> Unit | str:
    if isinstance(stored, str):
        return stored
    unit_type = _UNIT_TYPES[stored.kind]
    if stored.at:
        return unit_type(stored.layer, stored.index, stored.at)
    return unit_type(stored.layer, stored.index)


def _read_point(stored: _StoredFaithfulness) -> FaithfulnessPoint:
    values = {name: getattr(stored, name) for name in FaithfulnessPoint._fields}
    if None in values.values():
        return FaithfulnessPoint.unmeasured(stored.size)
    return FaithfulnessPoint(**values)


# The file of circuit-tracer's viewer


def _viewer_graph(circuit: Circuit, slug: str, explanations: Explanations | None) -> dict[str, Any]:
    nodes = _viewer_nodes(circuit, explanations)
    weights: dict[tuple[Unit | str, Unit | str], float] = defaultdict(float)
    for edge in circuit.edges:  # a head's query, key and value are one link there
        weights[edge.source, edge.target] += edge.weight
    links = []
    for (source, target), weight in weights.items():
        links.append({"source": nodes[source]["node_id"], "target": nodes[target]["node_id"], "weight": weight})
    return {
        "metadata": {
            "slug": slug,
            "scan": circuit.model,
            "prompt_tokens": circuit.tokens,
            "prompt": "".join(circuit.tokens),
            "transcoder_list": [],
            "node_threshold": 1.0,
            "schema_version": 1,
        },
        "qParams": {"pinnedIds": [], "supernodes": [], "linkType": "both", "clickedId": "", "sg_pos": ""},
        "nodes": list(nodes.values()),
        "links": links,
    }


def _viewer_nodes(circuit: Circuit, explanations: Explanations | None) -> dict[Unit | str, dict[str, Any]]:
    """The viewer knows only transcoders' features, so each unit poses as one, with its own name as its label."""
    labels: dict[Unit | str, str] = {explanation.unit: explanation.label for explanation in explanations or []}
    influences = _cumulative_influences(circuit.nodes)
    probability = float(expit(circuit.full.mean()))  # of the correct answer, if the model gives one of the two
    entries = {}
    for number, node in enumerate(circuit.nodes):
        layer = str(node.layer)
        feature_type = "cross layer transcoder"
        name = str(node.part)
        if node.part == EMBEDDING:
            layer = "E"
            feature_type = "embedding"
        elif node.part == LOGITS:
            feature_type = "logit"
            name = f'Output "correct" (p={probability:.3f})'
        elif node.part in labels:
            name += f": {labels[node.part]}"
        entries[node.part] = {
            "node_id": f"{layer}_{number}_{node.position}",
            "jsNodeId": f"{layer}_{number}-{node.position}",
            "feature": number,
            "layer": layer,
            "ctx_idx": node.position,
            "feature_type": feature_type,
            "clerp": name,
            "influence": influences.get(node.part),
            "activation": node.effect,
            "token_prob": probability if node.part == LOGITS else 0.0,
            "is_target_logit": node.part == LOGITS,
            "run_idx": 0,
            "reverse_ctx_idx": 0,
        }
    return entries


def _cumulative_influences(nodes: list[CircuitNode]) -> dict[Unit | str, float]:
    """Each node's share of all effects, with those of the stronger nodes. So the most important has the smallest."""
    strongest_first = sorted((node for node in nodes if node.part != LOGITS), key=lambda node: -abs(node.effect))
    sums = np.cumsum([abs(node.effect) for node in strongest_first]).tolist()
    return {node.part: so_far / max(sums[-1], 1e-30) for node, so_far in zip(strongest_first, sums, strict=True)}
