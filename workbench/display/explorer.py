"""`wb.explore`: the widgets, and what each click does."""

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.causal.edits import Edit
from workbench.causal.units import Neuron, Unit, check_units
from workbench.circuits.explanations import Explanations
from workbench.circuits.report import Circuit
from workbench.core.sites import layers_with
from workbench.core.structure import NEURONS
from workbench.display import panels
from workbench.display.clicks import Clicks
from workbench.display.exploration import Behaviour, Exploration, as_pair
from workbench.display.graph import graph
from workbench.inputs.cases import Case, Messages, chat, check_prompt
from workbench.inputs.reading import Cases, read_cases
from workbench.loading.model import Model, check_model
from workbench.meanings.atlas import SIGNS, Atlas
from workbench.meanings.descriptions import Description, describe, gather_evidence
from workbench.meanings.embedder import MINILM
from workbench.meanings.indexing import resolve_atlas
from workbench.meanings.vectors import SignedNeuron
from workbench.repair.comparison import compare_edits
from workbench.repair.repair import Repair
from workbench.support.errors import WorkbenchError
from workbench.support.storage import PathLike


def explore(
    model: Model,
    case: Case | None = None,
    *,
    cases: Cases | None = None,
    atlas: Atlas | None = None,
    embedder: PathLike = MINILM,
    circuit: Circuit | None = None,
    explanations: Explanations | None = None,
) -> "Explorer":
    """An app for Jupyter: type a prompt and two answers, find the neurons behind the choice, and edit them.

        wb.explore(model)

    `case` fills in the form. The edits can be tested on `cases`, or on a file whose path you type. Without
    `atlas`, the default one is made, or read from the cache, when you ask for exemplars. Edits hold only while the
    app measures, so the model is never left changed. With a `circuit`, it also shows that graph with any
    `explanations`, and a click on a node chooses its unit for Ablate and Scale.
    """
    check_model(model)
    layers_with(model, NEURONS)
    listed = None if cases is None else read_cases(cases)
    case = listed[0] if case is None and listed and circuit is not None else case
    if case is None and model.tokenizer.chat_template:
        case = Case(chat("Which is bigger, 9.8 or 9.11?", prefill="The bigger number is"), "9.8", "9.11")
    elif case is None:
        case = Case("The keys to the cabinet", "are", "is")
    elif not isinstance(case, Case):
        raise WorkbenchError(f"case must be one wb.Case, not {case!r:.80}.")
    if circuit is None and explanations is not None:
        raise WorkbenchError("explanations label a circuit's graph. Give circuit= too, or leave them out.")
    drawn = None if circuit is None else (circuit, graph(circuit, *filter(None, [explanations])).html)
    check_units(model, circuit.units if circuit else [])
    atlas = None if atlas is None else resolve_atlas(model, atlas)
    return Explorer(model, as_pair(model, case), atlas, embedder, listed, drawn)


class _Form(widgets.VBox):
    """The fields of a case. Messages before the last question are kept, but not shown."""

    def __init__(self, case: Case, has_template: bool, run: widgets.Button, clicks: Clicks) -> None:
        turns = [{"role": "user", "content": case.prompt}] if isinstance(case.prompt, str) else list(case.prompt)
        prefill = turns.pop()["content"] if len(turns) > 1 and turns[-1]["role"] == "assistant" else ""
        self._earlier: Messages = turns[:-1]
        self._role, self._verbatim = turns[-1]["role"], case.verbatim
        self.prompt = widgets.Textarea(turns[-1]["content"], description="Prompt", rows=2, layout={"width": "auto"})
        self.correct = widgets.Text(case.rights[0], description="Correct")
        self.wrong = widgets.Text(case.wrongs[0], description="Wrong")
        self.chat = widgets.Checkbox(not isinstance(case.prompt, str), description="Use the chat template")
        self.prefill = widgets.Text(prefill, description="Reply starts", disabled=not self.chat.value)
        self.chat.observe(lambda change: setattr(self.prefill, "disabled", not change["new"]), "value")
        self._clicks = clicks
        self._fields = [clicks.field(each) for each in (self.prompt, self.correct, self.wrong, self.chat, self.prefill)]
        rows = [[self.chat, self.prefill]] * (has_template or self.chat.value) + [[self.correct, self.wrong, run]]
        super().__init__([self.prompt, *(widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows)])

    def case(self) -> Case:
        """A space before the answer belongs to the answer's token. Left on the prompt, only the reply would see it."""
        space = "" if self._verbatim else " "
        prompt, correct, wrong, is_chat, start = map(self._clicks.value, self._fields)
        prompt, start = prompt.rstrip("" if is_chat else space), start.rstrip(space)
        if is_chat and prompt:
            prefill = [{"role": "assistant", "content": start}] * bool(start)
            prompt = [*self._earlier, {"role": self._role, "content": prompt}, *prefill]
        return Case(check_prompt(prompt), correct, wrong, verbatim=self._verbatim)


class _StatusStream(io.StringIO):
    """Shows the latest line of a progress bar in the widget. Jupyter would send it to a log that nobody has open."""

    def __init__(self, status: Any) -> None:
        super().__init__()
        self._status = status

    def write(self, text: str) -> int:
        if lines := text.strip().splitlines():
            self._status.value = panels.note(lines[-1])
        return len(text)


class Explorer(widgets.VBox):
    """What `wb.explore` returns. `case`, `repair` and `code` give its current state."""

    def __init__(
        self,
        model: Model,
        case: Case,
        atlas: Atlas | None,
        embedder: PathLike,
        cases: list[Case] | None,
        drawn: tuple[Circuit, str] | None = None,
    ) -> None:
        self._model, self._atlas, self._embedder, self._cases = model, atlas, embedder, cases
        self._state = Exploration(model, case, Edit())
        self._history: list[Edit] = []
        self._before: Behaviour | None = None
        self._ranked: list[Neuron] = []
        self._chosen: Unit | None = None
        self._labels: dict[SignedNeuron, Description] = {}
        # A button stays with its neuron, since a click can arrive after the list has been ranked again.
        self._rows: dict[Neuron, Any] = {}

        self._circuit = drawn[0] if drawn else None
        self._clicks = Clicks(lambda number: self._guarded(partial(self._choose_node, number)))

        self._status, self._outcome, self._map, self._name, self._code = (widgets.HTML() for _ in range(5))
        self._neuron = widgets.HTML(panels.note("Click a neuron to see what it responds to."))
        self._neuron.layout = {"flex": "1 1 380px", "min_width": "0"}
        run = self._button("Run", self._run, "primary")
        self._form = _Form(case, bool(model.tokenizer.chat_template), run, self._clicks)
        self._factor = widgets.FloatText(2.0, description="Factor", step=0.5, layout={"width": "170px"})
        ablate = self._button("Ablate", lambda: self._edit(self._chosen, 0.0))
        scale = self._button("Scale", self._scale)
        self._on_unit = [ablate, scale]
        self._on_neuron = [self._button("Exemplars", self._find_exemplars), self._button("Label", self._label)]
        self._undo = self._button("Undo", self._go_back)
        hint = f"the {len(cases)} cases that you gave, or a path" if cases else "the path of a file of cases"
        self._file, self._tested = widgets.Text(description="Cases", placeholder=hint), widgets.HTML()
        self._file.layout.width = "420px"
        self._clicks.field(self._file)
        self._clicks.field(self._factor)
        wrapped = {"flex_flow": "row wrap"}
        self._ranking, self._removals = widgets.VBox(), widgets.HBox(layout=wrapped)
        heading = widgets.HTML("<h4>Neurons</h4>" + panels.note("Positive supports the correct answer."))
        ranking = widgets.VBox([heading, self._ranking], layout={"flex": "0 0 240px"})
        super().__init__(
            [
                widgets.HTML(panels.STYLE, layout={"display": "none"}),
                self._clicks,
                self._form,
                self._outcome,
                self._removals,
                widgets.HBox([self._name, ablate, self._factor, scale, self._undo, *self._on_neuron], layout=wrapped),
                widgets.HBox([self._file, self._button("Test edits", self._test)], layout=wrapped),
                self._status,
                self._tested,
                *([widgets.HTML(drawn[1])] if drawn else []),
                widgets.HBox([ranking, self._neuron], layout=wrapped),
                self._map,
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

    def _button(self, name: str, action: Callable[[], None], style: str = "", width: str = "100px") -> Any:
        button = widgets.Button(description=name, button_style=style, layout={"width": width})
        button.on_click(lambda _: self._guarded(action))
        return self._clicks.button(button)

    def _choose_node(self, number: int) -> None:
        assert self._circuit is not None
        if not isinstance(part := self._circuit.nodes[number].part, Unit):
            self._chosen, self._neuron.value = None, ""
            raise WorkbenchError(f"{part} is not a single unit, so it cannot be edited here. Click another node.")
        self._choose(part)

    def _guarded(self, action: Callable[[], None]) -> None:
        """Jupyter would send a callback's exceptions and warnings to a log that nobody has open."""
        self._status.value = panels.note("Working…")
        try:
            with redirect_stderr(_StatusStream(self._status)), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                action()
            messages = dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning)
            self._status.value = panels.note("Ready.") + "".join(map(panels.error, messages))
        except WorkbenchError as error:
            self._status.value = panels.error(str(error))
        except KeyboardInterrupt:
            self._status.value = panels.error("Interrupted. Click again to carry on.")
        except Exception as error:
            self._status.value = panels.error(f"{type(error).__name__}: {error}")
        for button in self._on_unit:
            button.disabled = self._chosen is None and self._circuit is None  # a node's click may still be on its way
        for button in self._on_neuron:
            button.disabled = not isinstance(self._chosen, Neuron)
        self._on_neuron[0].layout.display = None if self._atlas is None else "none"
        self._undo.disabled = not self._history
        self._name.value = panels.chosen(self._chosen)
        for neuron, row in self._rows.items():
            row.button_style = "primary" if neuron == self._chosen else ""

    def _run(self) -> None:
        self._before = None
        self._show(self._state.edit, self._history)

    def _scale(self) -> None:
        if (factor := self._clicks.value(self._factor)) == "":
            raise WorkbenchError("Type a number as the factor.")
        self._edit(self._chosen, float(factor))

    def _edit(self, neuron: Unit | None, scale: float) -> None:
        if neuron is None:
            raise WorkbenchError("Click a neuron or a node first.")
        edit = self._state.scaled(neuron, scale).edit
        self._show(edit, self._history if edit == self._state.edit else [*self._history, self._state.edit])

    def _go_back(self) -> None:
        if self._history:  # a double click can come after the last edit is undone
            self._show(self._history[-1], self._history[:-1])

    def _show(self, edit: Edit, history: list[Edit]) -> None:
        """Measures the case that the form holds now. The state is taken over only once the model has run in it."""
        state = Exploration(self._model, self._form.case(), edit)
        known = self._before if state.case == self._state.case else None
        before = known or replace(state, edit=Edit()).behaviour()
        after, found = state.behaviour() if edit.units else None, state.attribution()
        if edit != self._state.edit:
            self._tested.value = ""
        self._state, self._before, self._history = state, before, history
        self._outcome.value, self._code.value = panels.outcome(before, after, edit), panels.code(state.code)
        self._map.value, self._ranked = panels.attribution_map(found), list(found.ranked)
        for neuron, score in found.ranked.items():
            if neuron not in self._rows:
                self._rows[neuron] = self._button("", partial(self._choose, neuron), width="auto")
                self._rows[neuron].add_class("wb-chooses")
                self._rows[neuron].layout.height, self._rows[neuron].layout.margin = "26px", "1px 2px"
            self._rows[neuron].description = f"{neuron}  {score:+.2f}"
        self._ranking.children = [self._rows[neuron] for neuron in found.ranked]
        self._removals.children = [
            self._button(f"Restore {neuron}", partial(self._edit, neuron, 1.0), width="auto")
            for neuron in state.neurons
        ]
        if known is None:
            self._show_neuron()

    def _test(self) -> None:
        self._tested.value = ""
        path = self._clicks.value(self._file).strip().strip('"')
        if not (cases := read_cases(path) if path else self._cases):
            raise WorkbenchError("Type the path of a file of cases, with the columns prompt, correct and wrong.")
        edits = {"your edits": self._state.edit.applied(self._model)} if self._state.edit.units else {}
        found = compare_edits(self._model, cases, edits, replies=any(case.wrong is None for case in cases))
        self._tested.value = panels.tested(found)

    def _choose(self, neuron: Unit) -> None:
        self._chosen, self._name.value, self._neuron.value = neuron, panels.chosen(neuron), ""
        self._show_neuron()

    def _show_neuron(self) -> None:
        if not isinstance(neuron := self._chosen, Neuron):
            return
        if self._atlas is None:
            self._neuron.value = panels.neuron_alone(neuron, *self._state.activations(neuron))
            return
        if neuron not in self._atlas:
            self._neuron.value = panels.note(f"{neuron} is not in the atlas that you gave, so it has no exemplars.")
            return
        signed_neurons = [SignedNeuron(neuron, sign) for sign in SIGNS]
        sides = [
            self._labels.get(signed) or gather_evidence(self._model, self._atlas, signed) for signed in signed_neurons
        ]
        self._neuron.value = panels.neuron(*self._state.activations(neuron), self._atlas[neuron], sides)

    def _need_atlas(self) -> Atlas:
        if self._atlas is None:
            self._status.value = panels.note("Making the atlas: one pass over 19,000 tokens, then cached…")
            self._atlas = resolve_atlas(self._model, None)
        return self._atlas

    def _find_exemplars(self) -> None:
        self._need_atlas()
        self._show_neuron()

    def _label(self) -> None:
        """The test is a pass over text, so it labels all the listed neurons at once."""
        if not isinstance(self._chosen, Neuron):
            raise WorkbenchError("Only neurons have labels. Click one first.")
        atlas = self._need_atlas()
        if SignedNeuron(self._chosen, 1) not in self._labels:
            self._status.value = panels.note("Testing labels on 9,000 held-out tokens…")
            others = [neuron for neuron in self._ranked if neuron in atlas]
            neurons = dict.fromkeys([self._chosen, *others])
            found = describe(self._model, list(neurons), atlas=atlas, embedder=self._embedder)
            self._labels |= {SignedNeuron(entry.neuron, entry.sign): entry for entry in found}
        self._show_neuron()
