"""What the explorer knows: one case, the edits so far, and the measurements that it shows. No widgets."""

from dataclasses import dataclass, replace

import numpy as np

from workbench import Case, Feature, Model, Neuron, Repair, WorkbenchError, attribute, generate
from workbench.toolkit import Edit, MarginTask, Unit, check_number, iter_activations, runner

_REPLY_TOKENS = 12
_TOP_TOKENS = 5
_RANKED_NEURONS = 14


@dataclass(frozen=True)
class CaseResponse:
    """What the model does with a case."""

    reply: str
    margin: float
    top: list[tuple[str, float]]  # tokens and their probabilities, where the two answers part


@dataclass(frozen=True)
class TokenAttribution:
    """Gradient × activation, without the first token, on which a few enormous neurons would top every ranking."""

    tokens: list[str]
    by_token: np.ndarray  # [layer, token]
    ranked: dict[Neuron, float]


@dataclass(frozen=True)
class Exploration:
    """One state, which never changes, so that undoing is going back to an earlier one."""

    model: Model
    case: Case
    edit: Edit

    def scaled(self, unit: Unit, scale: float) -> "Exploration":
        """The state in which a unit has this scale."""
        return replace(self, edit=self.edit.with_scale(unit, check_number("The factor", scale)))

    @property
    def repair(self) -> Repair:
        return Repair.of(self.model, list(self.edit.units), scale=self.edit.scales)

    def response(self) -> CaseResponse:
        """What the edited model does."""
        model = self.model
        task = self._task()
        with self.edit.applied(model):
            reply = generate(model, self.case.prompt, max_new_tokens=_REPLY_TOKENS)
            (batch,) = runner.plan(model, task.sequences)
            hidden = runner.forward(model, batch)
        probabilities, ids = runner.logits(model, hidden[batch.last])[0].softmax(0).topk(_TOP_TOKENS)
        top = list(zip(model.encoder.token_labels(ids.tolist()), probabilities.tolist(), strict=True))
        return CaseResponse(reply=reply, margin=float(task.objective(batch, hidden)), top=top)

    def attribution(self) -> TokenAttribution:
        """Which neurons, on which tokens, make the edited model's margin."""
        with self.edit.applied(self.model):
            whole = attribute(self.model, self.case)
        assert whole.tokens and whole.token_scores
        tokens = whole.tokens[0]
        start = 1 if len(tokens) > 1 else 0
        scores = whole.token_scores[0][:, start:]  # [layer, token, neuron]
        without_first = replace(whole, scores=scores.sum(1))
        return TokenAttribution(
            tokens=tokens[start:],
            by_token=np.nansum(scores, 2),
            ranked={neuron: without_first[neuron] for neuron in without_first.top(_RANKED_NEURONS)},
        )

    def activations(self, neuron: Neuron) -> tuple[list[str], np.ndarray]:
        """The case's tokens, and the unedited neuron on them."""
        (sequence,) = self._task().sequences
        [(_, by_site)] = iter_activations(self.model, [sequence], [neuron.site])
        values = by_site[neuron.site][:, neuron.index]
        return self.model.encoder.sequence_texts(sequence.ids), values.float().numpy(force=True)

    def _task(self) -> MarginTask:
        try:
            return MarginTask(self.model, self.case)
        except WorkbenchError as error:  # there is only one case, so its number says nothing
            raise WorkbenchError(str(error).removeprefix("Case 1: ")) from None

    @property
    def code(self) -> str:
        """Python that reproduces this state."""
        arguments = f"{self.case.prompt!r}, {self.case.correct!r}, {self.case.wrong!r}"
        if self.case.verbatim:
            arguments += ", verbatim=True"
        return (
            "import workbench as wb\n\n"
            f"# model = wb.load({self.model.name!r})\n"
            f"case = wb.Case({arguments})\n"
            f"{_edit_as_code(self.edit)}\n"
            f"    print(wb.generate(model, case.prompt, max_new_tokens={_REPLY_TOKENS}))\n"
            "    print(wb.score(model, case))\n"
        )


def _edit_as_code(edit: Edit) -> str:
    """The start of a `with` block that applies the edit."""
    if any(isinstance(unit, Feature) for unit in edit.units):  # which a repair cannot hold
        blocks = []
        for unit, scale in zip(edit.units, edit.scales, strict=True):
            blocks.append(f"wb.ablate(model, {_unit_as_code(unit)}, mode='scale', value={scale})")
        return f"with {', '.join(blocks)}:"
    units = ", ".join(_unit_as_code(unit) for unit in edit.units)
    return f"repair = wb.Repair.of(model, [{units}], scale={edit.scales})\nwith repair.applied(model):"


def _unit_as_code(unit: Unit) -> str:
    arguments = ", ".join(repr(value) for value in vars(unit).values())
    return f"wb.{type(unit).__name__}({arguments})"
