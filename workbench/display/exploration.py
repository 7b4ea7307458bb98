"""What the explorer knows: one case, a history of edits, and the measurements that it shows. No widgets."""

from dataclasses import dataclass, replace

import numpy as np

from workbench.causal.activations import iter_activations
from workbench.causal.attribution import attribute
from workbench.causal.edits import Edit
from workbench.causal.units import Feature, Neuron, Unit
from workbench.core import runner
from workbench.core.tensors import to_numpy
from workbench.inputs.cases import Case
from workbench.loading.model import Model
from workbench.measure.generation import generate
from workbench.measure.margins import MarginTask
from workbench.repair.repair import Repair
from workbench.repair.wrong_answers import with_wrong_answers
from workbench.support.errors import WorkbenchError, check_number

REPLY_TOKENS, TOP_TOKENS, RANKED = 12, 5, 14


@dataclass(frozen=True)
class Behaviour:
    reply: str
    margin: float
    top: list[tuple[str, float]]  # tokens and their probabilities, where the two answers part


@dataclass(frozen=True)
class TokenAttribution:
    """Without the first token, on which a few enormous neurons would top every ranking."""

    tokens: list[str]
    by_token: np.ndarray  # [layer, token]
    ranked: dict[Neuron, float]


@dataclass(frozen=True)
class Exploration:
    """One state, which never changes, so that undoing is going back to an earlier one."""

    model: Model
    case: Case
    edit: Edit

    def scaled(self, neuron: Unit, scale: float) -> "Exploration":
        return replace(self, edit=self.edit.with_scale(neuron, check_number("The factor", scale)))

    @property
    def neurons(self) -> list[Unit]:
        return list(self.edit.units)

    @property
    def repair(self) -> Repair:
        return Repair.of(self.model, self.neurons, scale=self.edit.scales)

    def behaviour(self) -> Behaviour:
        model, task = self.model, self._task()
        with self.edit.applied(self.model):
            reply = generate(model, self.case.prompt, max_new_tokens=REPLY_TOKENS)
            (batch,) = runner.batches(model, task.sequences)
            hidden = runner.forward(model, batch)
        chances, tokens = runner.logits(model, hidden[batch.last])[0].softmax(0).topk(TOP_TOKENS)
        top = list(zip(model.encoder.token_labels(tokens.tolist()), chances.tolist(), strict=True))
        return Behaviour(reply, float(task.objective(batch, hidden)), top)

    def attribution(self) -> TokenAttribution:
        with self.edit.applied(self.model):
            found = attribute(self.model, self.case)
        assert found.tokens and found.token_scores
        start = min(1, len(found.tokens[0]) - 1)
        scores = found.token_scores[0][:, start:]
        rest = replace(found, scores=scores.sum(1))
        return TokenAttribution(
            found.tokens[0][start:], np.nansum(scores, 2), {neuron: rest[neuron] for neuron in rest.top(RANKED)}
        )

    def activations(self, neuron: Neuron) -> tuple[list[str], np.ndarray]:
        """The case's tokens, and the unedited neuron on them."""
        (sequence,) = self._task().sequences
        ((_, seen),) = iter_activations(self.model, [sequence], [neuron.site])
        return self.model.encoder.sequence_texts(sequence.ids), to_numpy(seen[neuron.site][:, neuron.index])

    def _task(self) -> MarginTask:
        try:
            return MarginTask(self.model, self.case)
        except WorkbenchError as error:
            raise WorkbenchError(str(error).removeprefix("Case 1: ")) from None

    @property
    def code(self) -> str:
        case = self.case
        answers = f"{case.correct!r}, {case.wrong!r}" + ", verbatim=True" * case.verbatim
        neurons = ", ".join(map(_as_code, self.edit.units))
        block = f"repair = wb.Repair.of(model, [{neurons}], scale={self.edit.scales})\nwith repair.applied(model):"
        if any(isinstance(unit, Feature) for unit in self.edit.units):  # which a repair cannot hold
            each = (f"wb.ablate(model, {_as_code(unit)}, mode='scale', value={scale})" for unit, scale, _ in self.edit)
            block = f"with {', '.join(each)}:"
        return (
            f"import workbench as wb\n\n# model = wb.load({self.model.name!r})\n"
            f"case = wb.Case({case.prompt!r}, {answers})\n"
            f"{block}\n"
            f"    print(wb.generate(model, case.prompt, max_new_tokens={REPLY_TOKENS}))\n"
            "    print(wb.score(model, case))\n"
        )


def _as_code(unit: Unit) -> str:
    return f"wb.{type(unit).__name__}({', '.join(map(repr, vars(unit).values()))})"


def as_pair(model: Model, case: Case) -> Case:
    """The form has room for two answers, so it gets the likeliest right one and the likeliest wrong one."""
    if case.is_sentences:
        raise WorkbenchError("The explorer needs a prompt. Give the start of the sentences, with their next words.")
    (case,) = with_wrong_answers(model, [case])
    if len(case.rights) + len(case.wrongs) == 2:
        return replace(case, correct=case.rights[0], wrong=case.wrongs[0])
    right = case.rights[0]
    wrong = case.wrongs[
        MarginTask(model, [replace(case, correct=right, wrong=w) for w in case.wrongs]).values().argmin()
    ]
    right = case.rights[
        MarginTask(model, [replace(case, correct=r, wrong=wrong) for r in case.rights]).values().argmax()
    ]
    return replace(case, correct=right, wrong=wrong)
