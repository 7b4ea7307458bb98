"""Clicks that reach the kernel in order, each with what the fields showed at that moment.

While the kernel is busy, ipywidgets holds back a field's changes but sends clicks at once, so a click can overtake the
text that was typed before it. Here a script takes each click, and appends it to a list in one hidden field.
"""

import json
from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

# It is an attribute, since widgets run no script tags.
_SCRIPT = """window.wbClicks || document.addEventListener('click', window.wbClicks = event => {
  const app = event.target.closest?.('.wb-explorer'), target = event.target.closest?.('.wb-action, [data-node]');
  if (!app || !target) return;
  const key = element => element.className.match(/wb-key-(\\w+)/)[1];
  const click = {id: Math.random(), fields: {}};
  for (const field of app.querySelectorAll('.wb-field')) {
    const input = field.querySelector('input, textarea');
    click.fields[key(field)] = input.type === 'checkbox' ? input.checked : input.value;
  }
  if (target.dataset.node) click.node = Number(target.dataset.node);
  else { click.button = key(target); event.stopPropagation(); }
  if (target.matches('.wb-chooses')) {  /* the graph lets go of its node */
    app.querySelector('.wb-graph-nodes')?.dispatchEvent(new MouseEvent('click', {bubbles: true}));
  }
  app.clicks = [...(app.clicks ?? []).slice(-49), click];
  const list = app.querySelector('.wb-clicks input');
  list.value = JSON.stringify(app.clicks);
  list.dispatchEvent(new Event('input', {bubbles: true}));
}, true)"""


class Clicks(widgets.VBox):
    """A hidden part of the explorer. `on_node` is called with the number of a clicked node of the graph."""

    def __init__(self, on_node: Callable[[int], None]) -> None:
        self._on_node = on_node
        self._buttons: dict[str, widgets.Button] = {}
        self._handled_ids: set[float] = set()
        self._values_at_click: dict[str, Any] = {}
        click_list = widgets.Text().add_class("wb-clicks")
        click_list.observe(self._receive, "value")
        script = widgets.HTML(f'<style onload="{escape(_SCRIPT)}">.wb-clicks {{ display: none; }}</style>')
        super().__init__([script, click_list], layout={"display": "none"})

    def watch_button(self, button: widgets.Button) -> None:
        """From now on, this button's clicks come through the list."""
        self._buttons[button.model_id] = button
        button.add_class("wb-action").add_class(f"wb-key-{button.model_id}")

    def watch_field(self, field: widgets.ValueWidget) -> None:
        """From now on, each click brings this field's value along."""
        field.add_class("wb-field").add_class(f"wb-key-{field.model_id}")

    def value(self, field: widgets.ValueWidget) -> Any:
        """What the field showed at the click that is being handled."""
        return self._values_at_click.get(field.model_id, field.value)

    def _receive(self, change: dict[str, Any]) -> None:
        """The list holds the latest clicks, of which some have been handled already."""
        for click in json.loads(change["new"]):
            if click["id"] in self._handled_ids:
                continue
            self._handled_ids.add(click["id"])
            self._values_at_click = click["fields"]
            if "node" in click:
                self._on_node(click["node"])
            else:
                self._buttons[click["button"]].click()
            self._values_at_click = {}
