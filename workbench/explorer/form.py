"""The fields in which a case is typed."""

from dataclasses import replace

import ipywidgets as widgets
import torch

from workbench import Case, Model, WorkbenchError, margins
from workbench.explorer.clicks import Clicks
from workbench.explorer.panels import WRAPPED
from workbench.studies.repair.wrong_answers import with_wrong_answers
from workbench.toolkit import check_prompt


class CaseForm(widgets.VBox):
    """The fields of a case, and the button that runs it. Messages before the last question are kept, but not shown."""

    def __init__(self, case: Case, has_template: bool, run: widgets.Button, clicks: Clicks) -> None:
        turns = [{"role": "user", "content": case.prompt}] if isinstance(case.prompt, str) else list(case.prompt)
        prefill = ""
        if len(turns) > 1 and turns[-1]["role"] == "assistant":
            prefill = turns.pop()["content"]
        question = turns.pop()
        self._earlier_turns = turns
        self._role = question["role"]
        self._verbatim = case.verbatim
        self._clicks = clicks

        is_chat = not isinstance(case.prompt, str)
        self._prompt = widgets.Textarea(question["content"], description="Prompt", rows=2, layout={"width": "auto"})
        self._correct = widgets.Text(case.rights[0], description="Correct")
        self._wrong = widgets.Text(case.wrongs[0], description="Wrong")
        self._is_chat = widgets.Checkbox(is_chat, description="Use the chat template")
        self._prefill = widgets.Text(prefill, description="Reply starts", disabled=not is_chat)
        self._is_chat.observe(lambda change: setattr(self._prefill, "disabled", not change["new"]), "value")
        for field in (self._prompt, self._correct, self._wrong, self._is_chat, self._prefill):
            clicks.watch_field(field)

        rows = [self._prompt]
        if has_template or is_chat:
            rows.append(widgets.HBox([self._is_chat, self._prefill], layout=WRAPPED))
        rows.append(widgets.HBox([self._correct, self._wrong, run], layout=WRAPPED))
        super().__init__(rows)

    def case(self) -> Case:
        """The case that the fields showed at the click that is being handled."""
        shown = self._clicks.value
        text = shown(self._prompt)
        prompt: str | list[dict[str, str]]
        if shown(self._is_chat) and text:
            prompt = [*self._earlier_turns, {"role": self._role, "content": text}]
            prefill = self._without_last_spaces(shown(self._prefill))
            if prefill:
                prompt.append({"role": "assistant", "content": prefill})
        else:
            prompt = self._without_last_spaces(text)
        check_prompt(prompt)  # a case would take an empty prompt to mean that the answers are whole sentences
        return Case(prompt, shown(self._correct), shown(self._wrong), verbatim=self._verbatim)

    def _without_last_spaces(self, text: str) -> str:
        """A space before the answer belongs to the answer's token. Left on the prompt, only the reply would see it."""
        return text if self._verbatim else text.rstrip(" ")


def as_pair(model: Model, case: Case) -> Case:
    """The form has room for two answers. It gets the wrong one that does best, and the best right one against that."""
    if case.is_sentences:
        raise WorkbenchError("The explorer needs a prompt. Give the start of the sentences, with their next words.")
    (case,) = with_wrong_answers(model, [case])
    right, wrong = case.rights[0], case.wrongs[0]
    if len(case.rights) + len(case.wrongs) > 2:
        with torch.no_grad():
            with_each_wrong = [replace(case, correct=right, wrong=answer) for answer in case.wrongs]
            wrong = case.wrongs[int(margins(model, with_each_wrong).argmin())]
            with_each_right = [replace(case, correct=answer, wrong=wrong) for answer in case.rights]
            right = case.rights[int(margins(model, with_each_right).argmax())]
    return replace(case, correct=right, wrong=wrong)
