"""What a neuron responds to and what it does, with a label that is tested on other text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from torch import Tensor

from workbench.causal.unit_weights import direct_logits
from workbench.causal.units import Neuron, check_neurons
from workbench.core.tokens import Tokens
from workbench.inputs.reading import Cases
from workbench.inputs.text import Text, read_text, topic_text
from workbench.loading.model import Model, check_model
from workbench.meanings.atlas import SIGNS, Atlas, Exemplar
from workbench.meanings.concepts import Concept
from workbench.meanings.embedder import MINILM, load_embedder
from workbench.meanings.firing import firing
from workbench.meanings.indexing import WINDOW, check_unedited, hash_items, resolve_atlas
from workbench.meanings.labels import Contexts, Simulator, common_tokens
from workbench.meanings.statistics import FIRING
from workbench.meanings.vectors import NeuronVectors, SignedNeuron, signs_on_cases
from workbench.measure.margins import MarginTask
from workbench.measure.windows import in_pieces, take, text_windows
from workbench.support.errors import WorkbenchError, check_count
from workbench.support.progress import progress
from workbench.support.results import ListResult
from workbench.support.storage import PathLike

GOOD_SCORE = 0.3
MIN_WINDOWS = 3  # a label is scored only if its neuron fires in at least this many windows of the test text
_TOKENS = 5  # how many promoted tokens are listed, and how many suppressed ones
_USUAL_TOKENS = 8192


@dataclass(frozen=True)
class Description:
    """One sign of one neuron. A describer is given one that has no `guess` or `score` yet."""

    neuron: Neuron
    sign: int
    exemplars: list[Exemplar]
    tokens: list[str]  # at the exemplars' peaks, the most frequent first
    promotes: list[str]  # by the direct path to the output; later layers may undo it
    suppresses: list[str]
    guess: str | None = None  # the describer's label, good or not
    score: float | None = None  # the guess's correlation with firing on test text; None if the neuron rarely fires

    @property
    def explained(self) -> bool:
        return self.score is not None and self.score >= GOOD_SCORE

    @property
    def label(self) -> str:
        """The guess if it has passed its test, or else "unexplained"."""
        return self.guess if self.guess and self.explained else "unexplained"

    @property
    def name(self) -> str:
        return f"{self.neuron}{'+' if self.sign > 0 else '−'}"

    def __str__(self) -> str:
        score = "untested" if self.score is None else f"score {self.score:z.2f}"
        return f"{self.name}: {self.label} ({score}{'' if self.explained or not self.guess else f' for {self.guess}'})"

    def __repr__(self) -> str:
        effects = f"  promotes {self.promotes}\n  suppresses {self.suppresses}"
        return "\n".join([str(self), f"  fires on {self.tokens}", effects, *map(str, self.exemplars[:5])])


@dataclass(frozen=True, repr=False)
class Descriptions(ListResult[Description]):
    """A sequence of `Description`, in the order of the neurons."""

    _items = "entries"
    entries: list[Description]
    text_tokens: int

    def __getitem__(self, place: int) -> Description:
        if isinstance(place, Neuron):
            raise WorkbenchError("Index by place. To pick a neuron's: [each for each in found if each.neuron == ...].")
        return self.entries[place]

    def to_frame(self) -> pd.DataFrame:
        columns = ["name", "label", "score", "guess", "tokens", "promotes", "suppresses"]
        return pd.DataFrame([[getattr(entry, name) for name in columns] for entry in self], columns=columns)

    def to_dict(self) -> dict[str, object]:
        found = super().to_dict()
        for stored, entry in zip(found["entries"], self, strict=True):
            stored["label"] = entry.label
        return found

    def __repr__(self) -> str:
        head = (
            f"{sum(entry.explained for entry in self)} of {len(self)} labels hold on {self.text_tokens:,} other tokens:"
        )
        return "\n".join([head, *(f"  {entry}" for entry in self.entries[:40]), *["  …"] * (len(self) > 40)])


def describe(
    model: Model,
    neurons: Neuron | Iterable[Neuron],
    *,
    cases: Cases | None = None,
    atlas: Atlas | None = None,
    text: Text | None = None,
    text_tokens: int = 16384,
    describer: Callable[[Description], str | None] | None = None,
    embedder: PathLike = MINILM,
) -> Descriptions:
    """Label neurons from their exemplars, then score each label by how well it predicts firing on other text.

        wb.describe(model, wb.attribute(model, cases).top(10), cases=cases)

    Each sign is described separately. With `cases`, only the sign that matters for them is; a concept brings its signs.
    The test reads up to `text_tokens` of `text`, by default `wb.topics(held_out=True)`. `describer` takes a
    `Description` and returns a label or None; see docs/atlas.md for how a label is read.
    """
    check_model(model)
    check_unedited(model)
    check_count("text_tokens", text_tokens, 2)
    if describer is not None and not callable(describer):
        raise WorkbenchError(f"describer must be a function from a Description to a label, not {describer!r:.80}.")
    listed = check_neurons(model, neurons)
    task, embed = None if cases is None else MarginTask(model, cases), load_embedder(embedder)
    passages = topic_text(held_out=True) if text is None else read_text(text)
    atlas = resolve_atlas(model, atlas)
    if hash_items(passages) == atlas.source.text:
        raise WorkbenchError("The atlas was made from this text, so it cannot test the labels. Give another as text=.")
    if isinstance(neurons, Concept):
        signed_neurons = neurons.signed_neurons(model)
    else:
        signed_neurons = (
            signs_on_cases(task, listed)
            if task
            else [SignedNeuron(neuron, sign) for neuron in listed for sign in SIGNS]
        )
    entries = [gather_evidence(model, atlas, signed) for signed in signed_neurons]
    size = atlas.source.window
    windows = take(text_windows(model, in_pieces(passages, size), size), text_tokens)
    test = LabelTest(model, NeuronVectors(atlas, embed), windows, signed_neurons)
    with progress("Labelling", len(signed_neurons), "neuron") as bar:
        for place, (signed, entry) in enumerate(zip(signed_neurons, entries, strict=True)):
            if entry.exemplars:
                guess = describer(entry) if describer else test.simulator.best_label(signed, entry.exemplars)
                if guess is not None and not isinstance(guess, str):
                    raise WorkbenchError(f"A describer must return a string or None, not {guess!r:.80}.")
                if guess and guess.strip():
                    entries[place] = replace(entry, guess=guess.strip(), score=test.score(place, guess.strip()))
            bar.update()
    return Descriptions(entries, len(test.values))


def gather_evidence(model: Model, atlas: Atlas, signed: SignedNeuron) -> Description:
    """Collect what a describer sees: a neuron's exemplars, and the tokens that it promotes and suppresses."""
    neuron, sign = signed
    exemplars = atlas[neuron].side(sign).exemplars
    moved = direct_logits(model, neuron, sign)[: len(model.tokenizer)]
    up, down = (model.encoder.token_labels((way * moved).topk(_TOKENS).indices.tolist()) for way in SIGNS)
    return Description(neuron, sign, exemplars, [token for token, _ in common_tokens(exemplars)], up, down)


class LabelTest:
    """Scores labels against the neurons' real activations on the test text."""

    def __init__(
        self, model: Model, meanings: NeuronVectors, windows: Sequence[Tokens], signed_neurons: Sequence[SignedNeuron]
    ) -> None:
        pieces = [model.encoder.sequence_texts(window.ids) for window in windows]
        found = dict(firing(model, windows, signed_neurons))
        self.values, self._places = torch.cat([found[row] for row in sorted(found)]), Contexts.of(meanings, pieces)
        usual = take(text_windows(model, topic_text(), WINDOW), _USUAL_TOKENS)
        self.simulator = Simulator(meanings, [model.encoder.sequence_texts(window.ids) for window in usual])
        self._atlas, self._signed, self._texts = meanings.atlas, signed_neurons, ["".join(tokens) for tokens in pieces]
        self._windows = torch.repeat_interleave(torch.tensor([len(tokens) - 1 for tokens in pieces]))  # of each token

    def score(self, place: int, label: str) -> float | None:
        """Correlate the label's predictions with real firing, except in windows that hold one of its exemplars."""
        neuron, sign = self._signed[place]
        side = self._atlas[neuron].side(sign)
        quotes = ["".join(each.tokens) for each in side.exemplars]
        fresh = [not any(quote in text for quote in quotes) for text in self._texts]
        kept = torch.tensor(fresh)[self._windows]
        real = (self.values[kept, place] - FIRING * abs(side.peak)).clamp(min=0)
        if len(self._windows[kept][real > 0].unique()) < MIN_WINDOWS:
            return None
        return _correlation(self.simulator.predict(label, self._places)[kept], real)


def _correlation(a: Tensor, b: Tensor) -> float:
    return float(torch.cosine_similarity(a.double() - a.double().mean(), b.double() - b.double().mean(), 0, eps=1e-30))
