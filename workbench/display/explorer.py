"""`wb.explore`: the widgets, and what each click does."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.causal.edits import Edit
from workbench.causal.units import Neuron
from workbench.display import panels
from workbench.display.exploration import RANKED, Behaviour, Exploration
from workbench.inputs.cases import Case, Messages, chat
from workbench.loading.model import Model, check_model
from workbench.meanings.atlas import SIGNS, Atlas
from workbench.meanings.descriptions import Description, describe, gather_evidence
from workbench.meanings.embedder import MINILM
from workbench.meanings.indexing import resolve_atlas
from workbench.meanings.vectors import SignedNeuron
from workbench.repair.repair import Repair
from workbench.support.errors import WorkbenchError
from workbench.support.storage import PathLike


def explore(
    model: Model, case: Case | None = None, *, atlas: Atlas | None = None, embedder: PathLike = MINILM
) -> "Explorer":
    """An app for Jupyter: type a prompt and two answers, find the neurons behind the choice, and edit them.

        wb.explore(model)

    `case` fills in the form. Without `atlas`, the default one is made, or read from the cache, at the first click on a
    neuron. Edits hold only while the app measures, so the model is never left changed.
    """
    check_model(model)
    model.anatomy  # noqa: B018 (refuses an unsupported architecture)
    if case is None and model.tokenizer.chat_template:
        case = Case(chat("Which is bigger, 9.8 or 9.11?", prefill="The bigger number is"), "9.8", "9.11")
    elif case is None:
        case = Case("The keys to the cabinet", "are", "is")
    elif not isinstance(case, Case):
        raise WorkbenchError(f"case must be one wb.Case, not {case!r:.80}.")
    return Explorer(model, case, None if atlas is None else resolve_atlas(model, atlas), embedder)


class _Form(widgets.VBox):
    """The fields of a case. Messages before the last question are kept, but not shown."""

    def __init__(self, case: Case, has_template: bool, run: widgets.Button) -> None:
        turns = [{"role": "user", "content": case.prompt}] if isinstance(case.prompt, str) else list(case.prompt)
        prefill = turns.pop()["content"] if len(turns) > 1 and turns[-1]["role"] == "assistant" else ""
        self._earlier: Messages = turns[:-1]
        self._role, self._verbatim = turns[-1]["role"], case.verbatim
        self.prompt = widgets.Textarea(turns[-1]["content"], description="Prompt", rows=2, layout={"width": "auto"})
        self.correct = widgets.Text(case.correct, description="Correct")
        self.wrong = widgets.Text(case.wrong, description="Wrong")
        self.chat = widgets.Checkbox(not isinstance(case.prompt, str), description="Use the chat template")
        self.prefill = widgets.Text(prefill, description="Reply starts", disabled=not self.chat.value)
        self.chat.observe(lambda change: setattr(self.prefill, "disabled", not change["new"]), "value")
        rows = [[self.chat, self.prefill]] * (has_template or self.chat.value) + [[self.correct, self.wrong, run]]
        super().__init__([self.prompt, *(widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows)])

    def case(self) -> Case:
        prompt = self.prompt.value
        if self.chat.value and prompt:
            prefill = [{"role": "assistant", "content": self.prefill.value}] * bool(self.prefill.value)
            prompt = [*self._earlier, {"role": self._role, "content": prompt}, *prefill]
        return Case(prompt, self.correct.value, self.wrong.value, verbatim=self._verbatim)


class Explorer(widgets.VBox):
    """What `wb.explore` returns. `case`, `repair` and `code` give its current state."""

    def __init__(self, model: Model, case: Case, atlas: Atlas | None, embedder: PathLike) -> None:
        self._model, self._atlas, self._embedder = model, atlas, embedder
        self._state = Exploration(model, case, Edit())
        self._history: list[Edit] = []
        self._before: Behaviour | None = None
        self._ranked: list[Neuron] = []
        self._chosen: Neuron | None = None
        self._labels: dict[SignedNeuron, Description] = {}

        self._status, self._outcome, self._map, self._neuron, self._code = (widgets.HTML() for _ in range(5))
        self._map.layout = {"flex": "1 1 380px", "min_width": "0"}
        self._form = _Form(case, bool(model.tokenizer.chat_template), self._button("Run", self._run, "primary"))
        self._rows = [self._button("", partial(self._choose, place)) for place in range(RANKED)]
        for row in self._rows:
            row.layout = {"width": "auto", "height": "26px", "margin": "1px 2px"}
        self._factor = widgets.FloatText(2.0, description="Factor", step=0.5, layout={"width": "170px"})
        self._on_neuron = [
            self._button("Ablate", lambda: self._edit(0.0)),
            self._button("Scale", lambda: self._edit(self._factor.value)),
            self._button("Label", self._label),
        ]
        self._undo = self._button("Undo", self._go_back)
        ablate, scale, label = self._on_neuron
        heading = widgets.HTML("<h4>Neurons</h4>" + panels.note("Positive supports the correct answer."))
        ranking = widgets.VBox([heading, *self._rows], layout={"flex": "0 0 240px"})
        wrapped = {"flex_flow": "row wrap"}
        super().__init__(
            [
                widgets.HTML(panels.STYLE, layout={"display": "none"}),
                self._form,
                self._outcome,
                widgets.HBox([ablate, self._factor, scale, self._undo, label], layout=wrapped),
                self._status,
                widgets.HBox([self._map, ranking], layout=wrapped),
                self._neuron,
                self._code,
            ]
        )
        self.add_class("wb-explorer")
        self._guarded(self._run)

    @property
    def case(self) -> Case:
        return self._state.case

    @property
    def repair(self) -> Repair:
        return self._state.repair

    @property
    def code(self) -> str:
        return self._state.code

    def __repr__(self) -> str:
        return f"An explorer of {self._model.name}. Run this cell in JupyterLab to use it."

    def _button(self, name: str, action: Callable[[], None], style: str = "") -> Any:
        button = widgets.Button(description=name, button_style=style, layout={"width": "100px"})
        button.on_click(lambda _: self._guarded(action))
        return button

    def _guarded(self, action: Callable[[], None]) -> None:
        """Jupyter would send a callback's exception to a log that nobody has open."""
        self._status.value = panels.note("Working…")
        try:
            action()
            self._status.value = panels.note("Ready.")
        except WorkbenchError as error:
            self._status.value = panels.error(str(error))
        except KeyboardInterrupt:
            self._status.value = panels.error("Interrupted. Click again to carry on.")
        except Exception as error:
            self._status.value = panels.error(f"{type(error).__name__}: {error}")
        for button in self._on_neuron:
            button.disabled = self._chosen is None
        self._undo.disabled = not self._history
        for place, row in enumerate(self._rows):
            shown = place < len(self._ranked)
            row.layout.display = None if shown else "none"
            row.button_style = "primary" if shown and self._ranked[place] == self._chosen else ""

    def _run(self) -> None:
        state = replace(self._state, case=self._form.case())
        self._show(state, replace(state, edit=Edit()).behaviour(), self._history)
        self._show_neuron()

    def _edit(self, scale: float) -> None:
        assert self._chosen is not None and self._before is not None
        state = self._state.scaled(self._chosen, scale)
        if state.edit != self._state.edit:
            self._show(state, self._before, [*self._history, self._state.edit])

    def _go_back(self) -> None:
        if self._history and self._before is not None:  # a double click can come after the last edit is undone
            self._show(replace(self._state, edit=self._history[-1]), self._before, self._history[:-1])

    def _show(self, state: Exploration, before: Behaviour, history: list[Edit]) -> None:
        """The state is taken over only once the model has run in it."""
        after, attribution = state.behaviour() if state.edit.units else None, state.attribution()
        self._state, self._before, self._history = state, before, history
        self._outcome.value, self._code.value = panels.outcome(before, after, state.edit), panels.code(state.code)
        self._map.value, self._ranked = panels.attribution_map(attribution), list(attribution.ranked)
        for row, (neuron, score) in zip(self._rows, attribution.ranked.items(), strict=False):
            row.description = f"{neuron}  {score:+.2f}"

    def _choose(self, place: int) -> None:
        self._chosen, self._neuron.value = self._ranked[place], ""
        self._show_neuron()

    def _show_neuron(self) -> None:
        if (neuron := self._chosen) is None:
            return
        if self._atlas is None:
            self._status.value = panels.note("Making the atlas: one pass over 19,000 tokens, then cached…")
            self._atlas = resolve_atlas(self._model, None)
        if neuron not in self._atlas:
            self._neuron.value = panels.note(f"{neuron} is not in the atlas that you gave, so it has no exemplars.")
            return
        signed_neurons = [SignedNeuron(neuron, sign) for sign in SIGNS]
        sides = [
            self._labels.get(signed) or gather_evidence(self._model, self._atlas, signed) for signed in signed_neurons
        ]
        self._neuron.value = panels.neuron(*self._state.activations(neuron), self._atlas[neuron], sides)

    def _label(self) -> None:
        """The test is a pass over text, so it labels all the listed neurons at once."""
        assert self._chosen is not None
        if SignedNeuron(self._chosen, 1) not in self._labels:
            self._status.value = panels.note("Testing labels on 9,000 held-out tokens…")
            others = [neuron for neuron in self._ranked if self._atlas is None or neuron in self._atlas]
            neurons = dict.fromkeys([self._chosen, *others])
            found = describe(self._model, list(neurons), atlas=self._atlas, embedder=self._embedder)
            self._labels |= {SignedNeuron(entry.neuron, entry.sign): entry for entry in found}
        self._show_neuron()
