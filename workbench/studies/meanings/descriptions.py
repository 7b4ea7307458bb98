"""`wb.describe`: what a neuron responds to and what it does, with a label that is tested on other text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from torch import Tensor

from workbench import Model, Neuron, WorkbenchError, topics
from workbench.studies.meanings.atlas import Atlas, hash_items
from workbench.studies.meanings.checks import check_neurons, check_unedited
from workbench.studies.meanings.concepts import Concept
from workbench.studies.meanings.embedder import MINILM, load_embedder
from workbench.studies.meanings.indexing import WINDOW, resolve_atlas
from workbench.studies.meanings.labels import Contexts, Simulator, common_tokens
from workbench.studies.meanings.profiles import Exemplar
from workbench.studies.meanings.signs import SignedNeuron, both_signs, iter_firing, signs_on_cases
from workbench.studies.meanings.statistics import FIRING
from workbench.studies.meanings.vectors import NeuronVectors
from workbench.toolkit import (
    Cases,
    Kind,
    ListResult,
    MarginTask,
    PathLike,
    Text,
    Tokens,
    check_count,
    check_finite,
    check_model,
    float32_head,
    in_pieces,
    output_weights,
    progress,
    read_text,
    take,
    text_windows,
)

GOOD_SCORE = 0.3
_MIN_WINDOWS = 3  # a label is scored only if its neuron fires in at least this many windows of the test text
_LISTED_TOKENS = 5  # promoted ones, and as many suppressed ones
_ORDINARY_TOKENS = 8192  # of the text that shows how close to a phrase a context usually is
_PRINTED_LABELS = 40


@dataclass(frozen=True)
class Description:
    """What one sign of one neuron responds to and does. A describer is given one with no `guess` or `score` yet.

    Attributes:
        neuron, sign: The neuron, and 1 or -1.
        name: Both as text, such as "L3.N7+".
        exemplars: Its highest peaks, each with `.tokens`, `.activations` and `.peak_index`.
        tokens: Those at the peaks, the most frequent first.
        promotes, suppresses: Tokens whose logits it directly raises and lowers most.
        guess: The label that was tried, good or not.
        score: The guess's correlation with firing; None if it rarely fires.
        explained: Whether the score is at least 0.3.
        label: The guess if so, or else "unexplained".
    """

    neuron: Neuron
    sign: int
    exemplars: list[Exemplar]
    tokens: list[str]
    promotes: list[str]
    suppresses: list[str]
    guess: str | None = None
    score: float | None = None

    @property
    def explained(self) -> bool:
        return self.score is not None and self.score >= GOOD_SCORE

    @property
    def label(self) -> str:
        return self.guess if self.guess and self.explained else "unexplained"

    @property
    def name(self) -> str:
        return f"{self.neuron}{'+' if self.sign > 0 else '−'}"

    def __str__(self) -> str:
        result = "untested" if self.score is None else f"score {self.score:z.2f}"
        if self.guess and not self.explained:
            result += f" for {self.guess}"
        return f"{self.name}: {self.label} ({result})"

    def __repr__(self) -> str:
        lines = [
            str(self),
            f"  fires on {self.tokens}",
            f"  promotes {self.promotes}",
            f"  suppresses {self.suppresses}",
        ]
        lines += [str(exemplar) for exemplar in self.exemplars[:5]]
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Descriptions(ListResult[Description]):
    """What `wb.describe` returns: a sequence of `Description`, in the order of the neurons.

    Attributes:
        text_tokens: How many tokens the labels were tested on.
    """

    _items = "entries"
    entries: list[Description]
    text_tokens: int

    def __getitem__(self, place: int) -> Description:
        if isinstance(place, Neuron):
            raise WorkbenchError("Index by place. To pick a neuron's: [each for each in found if each.neuron == ...].")
        return self.entries[place]

    def to_frame(self) -> pd.DataFrame:
        columns = ["name", "label", "score", "guess", "tokens", "promotes", "suppresses"]
        rows = []
        for entry in self:
            rows.append([getattr(entry, name) for name in columns])
        return pd.DataFrame(rows, columns=columns)

    def to_dict(self) -> dict[str, object]:
        plain = super().to_dict()
        for plain_entry, entry in zip(plain["entries"], self, strict=True):
            plain_entry["label"] = entry.label
        return plain

    def __repr__(self) -> str:
        n_explained = sum(entry.explained for entry in self)
        lines = [f"{n_explained} of {len(self)} labels hold on {self.text_tokens:,} other tokens:"]
        lines += [f"  {entry}" for entry in self.entries[:_PRINTED_LABELS]]
        if len(self) > _PRINTED_LABELS:
            lines.append("  …")
        return "\n".join(lines)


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
    """Labels neurons from their exemplars, and returns `Descriptions` in which each label is scored by how well it
    predicts firing on other text.

        wb.describe(model, wb.attribute(model, cases).top(10), cases=cases)

    Each sign is described separately. With `cases`, only the sign that matters for them is; a concept brings its signs.
    The test reads up to `text_tokens` of `text`, by default `wb.topics(held_out=True)`. `describer` takes a
    `Description` and returns a label or None; see docs/explaining.md for how a label is read.

    Partial overlap between `text` and the atlas's text is not detected. `promotes` and `suppresses` follow the direct
    path, which says little about early layers.
    """
    check_model(model)
    check_unedited(model)
    check_count("text_tokens", text_tokens, 2)
    if describer is not None and not callable(describer):
        raise WorkbenchError(f"describer must be a function from a Description to a label, not {describer!r:.80}.")
    listed = check_neurons(model, neurons)
    task = None if cases is None else MarginTask(model, cases)
    embed = load_embedder(embedder)
    passages = read_text(topics(held_out=True) if text is None else text)
    atlas = resolve_atlas(model, atlas)  # the slow step, so everything else is checked first
    if hash_items(passages) == atlas.source.text:
        raise WorkbenchError("The atlas was made from this text, so it cannot test the labels. Give another as text=.")

    if isinstance(neurons, Concept):
        signed_neurons = neurons.signed_neurons(model)
    elif task is not None:
        signed_neurons = signs_on_cases(task, listed)
    else:
        signed_neurons = both_signs(listed)
    entries = [gather_evidence(model, atlas, neuron, sign) for neuron, sign in signed_neurons]

    window = atlas.source.window
    windows = take(text_windows(model, in_pieces(passages, window), window), text_tokens)
    test = LabelTest(model, NeuronVectors(atlas, embed), windows, signed_neurons)
    with progress("Labelling", len(entries), "neuron") as bar:
        for place, entry in enumerate(entries):
            guess = _guess_label(entry, describer, test.simulator)
            if guess:
                entries[place] = replace(entry, guess=guess, score=test.score(place, guess))
            bar.update()
    return Descriptions(entries, test.n_tokens)


def _guess_label(
    entry: Description, describer: Callable[[Description], str | None] | None, simulator: Simulator
) -> str:
    """Empty if there is no guess."""
    if not entry.exemplars:
        return ""
    if describer is None:
        return simulator.best_label(SignedNeuron(entry.neuron, entry.sign), entry.exemplars).strip()
    guess = describer(entry)
    if guess is not None and not isinstance(guess, str):
        raise WorkbenchError(f"A describer must return a string or None, not {guess!r:.80}.")
    return (guess or "").strip()


def gather_evidence(model: Model, atlas: Atlas, neuron: Neuron, sign: int) -> Description:
    """What a describer sees: a neuron's exemplars, and the tokens that it promotes and suppresses."""
    exemplars = atlas[neuron].side(sign).exemplars
    logit_changes = _direct_logits(model, neuron, sign)[: len(model.tokenizer)]
    return Description(
        neuron=neuron,
        sign=sign,
        exemplars=exemplars,
        tokens=list(common_tokens(exemplars)),
        promotes=model.encoder.token_labels(logit_changes.topk(_LISTED_TOKENS).indices.tolist()),
        suppresses=model.encoder.token_labels((-logit_changes).topk(_LISTED_TOKENS).indices.tolist()),
    )


def _direct_logits(model: Model, neuron: Neuron, sign: int) -> Tensor:
    """[vocabulary]: how a neuron's output moves the logits directly, up to scale. Later layers may undo it."""
    sites = model.structure.sites[neuron.layer]
    if model.structure.readout is None or Kind.MLP_OUT not in sites:
        raise WorkbenchError(
            f"In {model.name}, a neuron's output does not reach the logits by a plain sum and a norm, so what it "
            "promotes cannot be read from the weights. wb.atlas and wb.attribute still work."
        )
    paths = list(model.structure.readout)
    mlp_out = sites[Kind.MLP_OUT].path
    if not sites[Kind.NEURONS].path.startswith(mlp_out):  # it is a norm after the MLP, as in Gemma
        paths.insert(0, mlp_out)
    modules = [model.hf.get_submodule(path) for path in paths]
    head = model.hf.get_output_embeddings()

    written = sign * output_weights(model, neuron.site)[neuron.index]  # [1, d_model]
    states = torch.cat([torch.zeros_like(written), written])[None]  # what comes of the zeros is all the biases
    with torch.no_grad(), float32_head(head):
        for module in [*modules, head]:
            states = module.forward(states)  # not a call, which would run the user's hooks
    without_neuron, with_neuron = states[0].float()
    changes = check_finite(with_neuron - without_neuron)
    return changes - changes.mean()


class LabelTest:
    """Scores labels against the neurons' real activations on the test text."""

    def __init__(
        self, model: Model, meanings: NeuronVectors, windows: Sequence[Tokens], signed_neurons: Sequence[SignedNeuron]
    ) -> None:
        self._atlas = meanings.atlas
        self._signed_neurons = signed_neurons

        firing_by_window = dict(iter_firing(model, windows, signed_neurons))
        self._firing = torch.cat([firing_by_window[row] for row in range(len(windows))])  # [token, signed neuron]
        self.n_tokens = len(self._firing)

        window_tokens = [model.encoder.sequence_texts(window.ids) for window in windows]
        self._contexts = Contexts.of(meanings, window_tokens)
        self._window_texts = ["".join(tokens) for tokens in window_tokens]
        self._window_of_token = torch.repeat_interleave(torch.tensor([len(tokens) - 1 for tokens in window_tokens]))

        ordinary = take(text_windows(model, read_text(topics()), WINDOW), _ORDINARY_TOKENS)
        self.simulator = Simulator(meanings, [model.encoder.sequence_texts(window.ids) for window in ordinary])

    def score(self, place: int, label: str) -> float | None:
        """The correlation of a label's predictions with the real firing of the signed neuron at `place`.

        Windows that hold one of its exemplars do not count.
        """
        neuron, sign = self._signed_neurons[place]
        side = self._atlas[neuron].side(sign)
        exemplar_texts = [exemplar.text for exemplar in side.exemplars]
        is_unseen = []
        for window_text in self._window_texts:
            is_unseen.append(not any(text in window_text for text in exemplar_texts))
        is_counted = torch.tensor(is_unseen)[self._window_of_token]  # [token]

        real = (self._firing[is_counted, place] - FIRING * abs(side.peak)).clamp(min=0)
        firing_windows = self._window_of_token[is_counted][real > 0].unique()
        if len(firing_windows) < _MIN_WINDOWS:
            return None
        predicted = self.simulator.predict(label, self._contexts)[is_counted]
        return _correlation(predicted.double(), real.double())


def _correlation(one: Tensor, other: Tensor) -> float:
    """Pearson's, which here is 0 if either is constant."""
    return float(torch.cosine_similarity(one - one.mean(), other - other.mean(), dim=0, eps=1e-30))
