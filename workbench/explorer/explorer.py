"""`wb.explore`: how the app is laid out, and what each click does."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ipywidgets as widgets

from workbench import (
    Atlas,
    Case,
    Circuit,
    EditComparison,
    Explanations,
    Model,
    Neuron,
    Repair,
    WorkbenchError,
    chat,
    compare_edits,
    graph,
    read_cases,
)
from workbench.explorer import panels
from workbench.explorer.clicks import Clicks
from workbench.explorer.exploration import CaseResponse, Exploration
from workbench.explorer.form import CaseForm, as_pair
from workbench.explorer.neuron_view import NeuronView
from workbench.explorer.panels import WRAPPED
from workbench.explorer.place import Place, find_place
from workbench.explorer.status import StatusLine
from workbench.studies.meanings.embedder import MINILM
from workbench.toolkit import Cases, Edit, Kind, PathLike, Unit, check_model, check_units, layers_with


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
    """Returns an `Explorer`, an app for Jupyter: type a prompt and two answers, find the neurons behind the choice, and
    edit them.

        wb.explore(model)

    `case` fills in the form. The edits can be tested on `cases`, or on a file whose path you type. Without
    `atlas`, the default one is made, or read from the cache, when you ask for exemplars. Edits hold only while the
    app measures, so the model is never left changed. With a `circuit`, it also shows that graph with any
    `explanations`, and a click on a node chooses its unit for Ablate and Scale.
    """
    check_model(model)
    layers_with(model, Kind.NEURONS)  # which fails if the model has no neurons to show
    test_cases = None if cases is None else read_cases(cases)
    if case is None:
        case = test_cases[0] if test_cases and circuit is not None else _default_case(model)
    elif not isinstance(case, Case):
        raise WorkbenchError(f"case must be one wb.Case, not {case!r:.80}.")
    drawn_circuit = _draw_circuit(model, circuit, explanations)
    if atlas is not None:
        if not isinstance(atlas, Atlas):
            raise WorkbenchError(f"atlas must come from wb.atlas or wb.Atlas.load, not be {atlas!r:.80}.")
        atlas.check(model)
    return Explorer(model, as_pair(model, case), atlas, embedder, test_cases, drawn_circuit)


def _default_case(model: Model) -> Case:
    if model.tokenizer.chat_template:
        return Case(chat("Which is bigger, 9.8 or 9.11?", prefill="The bigger number is"), "9.8", "9.11")
    return Case("The keys to the cabinet", "are", "is")


class _DrawnCircuit(NamedTuple):
    circuit: Circuit
    html: str


def _draw_circuit(model: Model, circuit: Circuit | None, explanations: Explanations | None) -> _DrawnCircuit | None:
    if circuit is None:
        if explanations is not None:
            raise WorkbenchError("explanations label a circuit's graph. Give circuit= too, or leave them out.")
        return None
    drawing = graph(circuit, explanations) if explanations else graph(circuit)
    check_units(model, circuit.units)
    return _DrawnCircuit(circuit, drawing.html)


class Explorer(widgets.VBox):
    """The widget that `wb.explore` returns.

    Attributes:
        case: The case that was last measured, at its place in the reply.
        repair: The edits so far, as a `Repair`.
        code: Python that reproduces the current state.
    """

    def __init__(
        self,
        model: Model,
        case: Case,
        atlas: Atlas | None,
        embedder: PathLike,
        cases: list[Case] | None,
        drawn: _DrawnCircuit | None = None,
    ) -> None:
        self._model = model
        self._test_cases = cases
        self._drawn = drawn
        self._state = Exploration(model, case, Edit())
        self._earlier_edits: list[Edit] = []
        self._unedited: CaseResponse | None = None  # to the state's case, once that has been measured
        self._place: Place | None = None
        self._ranked: list[Neuron] = []
        self._chosen: Unit | None = None

        self._clicks = Clicks(on_node=lambda number: self._handle(partial(self._choose_node, number)))
        self._status = StatusLine()
        self._neuron_view = NeuronView(model, atlas, embedder, self._status.say)
        run = self._button("Run", self._run, style="primary")
        self._form = CaseForm(case, bool(model.tokenizer.chat_template), run, self._clicks)
        self._words = widgets.HBox(layout=WRAPPED)
        self._place_note = widgets.HTML()
        self._outcome = widgets.HTML()
        self._restore_buttons = widgets.HBox(layout=WRAPPED)
        self._test_results = widgets.HTML()
        self._attribution_map = widgets.HTML()
        self._code_panel = widgets.HTML()

        rows = [
            widgets.HTML(panels.STYLE, layout={"display": "none"}),
            self._clicks,
            self._form,
            self._words,
            self._place_note,
            self._outcome,
            self._restore_buttons,
            self._build_editing_row(),
            self._build_testing_row(),
            self._status,
            self._test_results,
        ]
        if drawn is not None:
            rows.append(widgets.HTML(drawn.html))
        rows.append(widgets.HBox([self._build_ranking(), self._neuron_view], layout=WRAPPED))
        super().__init__([*rows, self._attribution_map, self._code_panel])
        self.add_class("wb-explorer")
        self._handle(self._run)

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

    # The controls

    def _build_editing_row(self) -> widgets.HBox:
        self._chosen_name = widgets.HTML()
        self._factor = widgets.FloatText(2.0, description="Factor", step=0.5, layout={"width": "170px"})
        self._clicks.watch_field(self._factor)
        self._ablate_button = self._button("Ablate", lambda: self._set_scale(self._chosen, 0.0))
        self._scale_button = self._button("Scale", self._scale_by_factor)
        self._undo_button = self._button("Undo", self._undo)
        self._exemplars_button = self._button("Exemplars", self._find_exemplars)
        self._label_button = self._button("Label", self._label)
        controls = [
            self._chosen_name,
            self._ablate_button,
            self._factor,
            self._scale_button,
            self._undo_button,
            self._exemplars_button,
            self._label_button,
        ]
        return widgets.HBox(controls, layout=WRAPPED)

    def _build_testing_row(self) -> widgets.HBox:
        hint = "the path of a file of cases"
        if self._test_cases:
            hint = f"the {len(self._test_cases)} cases that you gave, or a path"
        self._cases_path = widgets.Text(description="Cases", placeholder=hint, layout={"width": "420px"})
        self._clicks.watch_field(self._cases_path)
        return widgets.HBox([self._cases_path, self._button("Test edits", self._test_edits)], layout=WRAPPED)

    def _build_ranking(self) -> widgets.VBox:
        self._ranking = widgets.VBox()
        # A button stays with its neuron, since a click can arrive after the list has been ranked again.
        self._neuron_buttons: dict[Neuron, widgets.Button] = {}
        heading = widgets.HTML("<h4>Neurons</h4>" + panels.note("Positive supports the correct answer."))
        return widgets.VBox([heading, self._ranking], layout={"flex": "0 0 240px"})

    def _button(self, name: str, action: Callable[[], None], style: str = "", width: str = "100px") -> widgets.Button:
        button = widgets.Button(description=name, button_style=style, layout={"width": width})
        button.on_click(lambda _: self._handle(action))
        self._clicks.watch_button(button)
        return button

    def _handle(self, action: Callable[[], None]) -> None:
        """Does what a click asks for. Whether or not that works, the controls then match the state."""
        self._status.report_on(action)
        can_edit = self._chosen is not None or self._drawn is not None  # a node's click may still be on its way
        self._ablate_button.disabled = self._scale_button.disabled = not can_edit
        self._exemplars_button.disabled = self._label_button.disabled = not isinstance(self._chosen, Neuron)
        self._exemplars_button.layout.display = None if self._neuron_view.atlas is None else "none"
        self._undo_button.disabled = not self._earlier_edits
        self._chosen_name.value = panels.chosen(self._chosen)
        for neuron, button in self._neuron_buttons.items():
            button.button_style = "primary" if neuron == self._chosen else ""

    # Editing and measuring

    def _run(self) -> None:
        self._unedited = None
        self._measure(self._state.edit, self._earlier_edits, find_place(self._model, self._form.case()))

    def _choose_word(self, place: Place, word: re.Match[str]) -> None:
        typed = self._form.case()
        if typed.prompt != place.typed.prompt:
            raise WorkbenchError("That word is from the reply to an earlier prompt. Press Run first.")
        self._measure(self._state.edit, self._earlier_edits, place._replace(typed=typed).at_word(word))

    def _scale_by_factor(self) -> None:
        factor = self._clicks.value(self._factor)
        if factor == "":
            raise WorkbenchError("Type a number as the factor.")
        self._set_scale(self._chosen, float(factor))

    def _set_scale(self, unit: Unit | None, scale: float) -> None:
        if unit is None:
            raise WorkbenchError("Click a neuron or a node first.")
        edit = self._state.scaled(unit, scale).edit
        if edit == self._state.edit:
            self._measure(edit, self._earlier_edits)
        else:
            self._measure(edit, [*self._earlier_edits, self._state.edit])

    def _undo(self) -> None:
        if self._earlier_edits:  # a double click can come after the last edit is undone
            self._measure(self._earlier_edits[-1], self._earlier_edits[:-1])

    def _measure(self, edit: Edit, earlier_edits: list[Edit], place: Place | None = None) -> None:
        """Measures the case that the form holds now. The state is taken over only once the model has run in it."""
        place = place or self._place
        typed = self._form.case()
        if place is None or place.typed != typed:
            place = find_place(self._model, typed)
        state = Exploration(self._model, place.case, edit)
        is_new_case = self._unedited is None or state.case != self._state.case
        before = self._unedited
        if before is None or is_new_case:
            before = Exploration(self._model, state.case, Edit()).response()
        after = state.response() if edit.units else None
        attribution = state.attribution()

        if edit != self._state.edit:
            self._test_results.value = ""
        self._show_place(place)
        self._state = state
        self._unedited = before
        self._earlier_edits = earlier_edits

        self._outcome.value = panels.outcome(before, after, edit)
        self._code_panel.value = panels.code(state.code)
        self._attribution_map.value = panels.attribution_map(attribution)
        self._show_ranking(attribution.ranked)
        self._restore_buttons.children = [
            self._button(f"Restore {unit}", partial(self._set_scale, unit, 1.0), width="auto") for unit in edit.units
        ]
        if is_new_case:
            self._show_chosen_neuron()

    def _show_place(self, place: Place) -> None:
        if self._place is None or (place.typed.prompt, place.reply) != (self._place.typed.prompt, self._place.reply):
            words = []
            for text, word in place.pieces():
                button = self._button(text, partial(self._choose_word, place, word), width="auto")
                words.append(button.add_class("wb-word"))
            hint = widgets.HTML(panels.note("Its reply. Click the word that is wrong:"))
            self._words.children = [hint, *words] if words else []
        self._place = place
        self._place_note.value = panels.note(place.note) if place.note else ""

    def _show_ranking(self, scores: dict[Neuron, float]) -> None:
        self._ranked = list(scores)
        for neuron, score in scores.items():
            if neuron not in self._neuron_buttons:
                button = self._button("", partial(self._choose, neuron), width="auto")
                button.add_class("wb-chooses")
                button.layout.height = "26px"
                button.layout.margin = "1px 2px"
                self._neuron_buttons[neuron] = button
            self._neuron_buttons[neuron].description = f"{neuron}  {score:+.2f}"
        self._ranking.children = [self._neuron_buttons[neuron] for neuron in scores]

    def _test_edits(self) -> None:
        self._test_results.value = ""
        path = self._clicks.value(self._cases_path).strip().strip('"')  # Windows copies a path with quotes
        cases = read_cases(path) if path else self._test_cases
        if not cases:
            raise WorkbenchError("Type the path of a file of cases, with the columns prompt, correct and wrong.")
        edits = {}
        if self._state.edit.units:
            edits["your edits"] = self._state.edit.applied(self._model)
        needs_replies = any(case.wrong is None for case in cases)
        comparison = compare_edits(self._model, cases, edits, replies=needs_replies)
        assert isinstance(comparison, EditComparison)
        self._test_results.value = panels.tested(comparison)

    # The chosen unit

    def _choose_node(self, number: int) -> None:
        assert self._drawn is not None
        part = self._drawn.circuit.nodes[number].part
        if not isinstance(part, Unit):
            self._chosen = None
            self._neuron_view.value = ""
            raise WorkbenchError(f"{part} is not a single unit, so it cannot be edited here. Click another node.")
        self._choose(part)

    def _choose(self, unit: Unit) -> None:
        self._chosen = unit
        self._chosen_name.value = panels.chosen(unit)
        self._neuron_view.value = ""
        self._show_chosen_neuron()

    def _show_chosen_neuron(self) -> None:
        if isinstance(self._chosen, Neuron):
            self._neuron_view.show(self._chosen, self._state)

    def _find_exemplars(self) -> None:
        self._neuron_view.fetch_atlas()
        self._show_chosen_neuron()

    def _label(self) -> None:
        if not isinstance(self._chosen, Neuron):
            raise WorkbenchError("Only neurons have labels. Click one first.")
        self._neuron_view.label(self._chosen, others=self._ranked)
        self._show_chosen_neuron()
