"""The explorer's panels as HTML. Colours are translucent and text inherits its own, so any theme stays legible."""

from collections.abc import Iterable
from html import escape

import numpy as np

from workbench import Description, EditComparison
from workbench.explorer.exploration import CaseResponse, TokenAttribution
from workbench.studies.meanings.profiles import Profile
from workbench.toolkit import BLUE, ORANGE, Edit, Unit, visible

STYLE = """<style>
.wb-explorer .widget-html-content { line-height: 1.5; min-width: 0; }
.wb-explorer h4 { margin: 10px 0 2px; font-size: 1.05em; }
.wb-note { opacity: 0.8; font-size: 0.92em; }
.wb-text { font-family: var(--jp-code-font-family, monospace); white-space: pre-wrap; overflow-wrap: anywhere; }
.wb-pair { display: grid; grid-template-columns: 1fr 1fr; gap: 12px; }
.wb-box { border: 1px solid #8886; border-radius: 4px; padding: 2px 10px 8px; min-width: 0; margin: 4px 0; }
.wb-error { border-left: 4px solid #D55E00; background: #D55E0022; padding: 4px 10px; white-space: pre-wrap; }
.wb-map { display: flex; flex-direction: column-reverse; max-height: 400px; overflow: auto; }
.wb-map table { border-collapse: collapse; font-size: 11px; line-height: 15px; width: 100%; }
.wb-map td { padding: 0; }
.wb-map th { font-weight: normal; text-align: right; padding: 0 6px 0 0; white-space: pre; width: 1%; }
.wb-map .wb-text { white-space: pre; }
.wb-token { border: 1px solid #8888; border-radius: 3px; padding: 0 3px; }
.wb-map tfoot th { text-align: left; position: sticky; bottom: 0; background: var(--jp-layout-color1, Canvas); }
.wb-scale span { padding: 0 10px; }
.wb-chosen { min-width: 130px; line-height: 32px; }
.wb-explorer .wb-word { background: none; border-bottom: 1px dotted; margin: 2px 1px; padding: 0 2px; }
.wb-peak { text-decoration: underline; }
</style>"""
WRAPPED = {"flex_flow": "row wrap"}  # the layout of a row of widgets

_MOST_CHARACTERS = 16  # of a token that stands alone
_MOST_EXEMPLARS = 6  # of each sign
_LAYERS_PER_TICK = 5
_SQUARE_ROOT = 0.5


def note(text: str) -> str:
    return f'<div class="wb-note">{escape(text)}</div>'


def error(text: str) -> str:
    return f'<div class="wb-error" role="alert">{escape(text)}</div>'


def chosen(unit: Unit | None) -> str:
    text = "No neuron chosen" if unit is None else f"Chosen: <b>{unit}</b>"
    return f'<div class="wb-chosen">{text}</div>'


def outcome(before: CaseResponse, after: CaseResponse | None, edit: Edit) -> str:
    """What the model does without the edits and with them, side by side."""
    scales = ", ".join(f"{unit} × {scale:g}" for unit, scale in zip(edit.units, edit.scales, strict=True))
    edited = note("Choose a neuron below, then ablate or scale it.") if after is None else _response(after)
    return (
        f'<div class="wb-pair"><div class="wb-box wb-before"><h4>Before</h4>{_response(before)}</div>'
        f'<div class="wb-box wb-after"><h4>After {scales}</h4>{edited}</div></div>'
    )


def _response(response: CaseResponse) -> str:
    top_tokens = []
    for token, probability in response.top:
        box = f'<span class="wb-token" {_shade(probability, 1)}>{_lone_token(token)}</span>'
        top_tokens.append(f'<span style="margin-right:8px">{box}&nbsp;{probability:.0%}</span>')
    verdict = "the correct answer wins" if response.margin > 0 else "the wrong answer wins"
    return (
        f"<div>Reply: {_text(response.reply)}</div><div>Margin <b>{response.margin:+.2f}</b>: {verdict}</div>"
        f"{note('Top tokens where the answers part:')}<div>{' '.join(top_tokens)}</div>"
    )


def tested(comparison: EditComparison) -> str:
    """Accuracy by group, without the edits and with them."""
    names = list(comparison.overall)  # the unedited model, and then the edited one if there are edits
    headings = ["group", "cases", *names]
    if len(names) > 1:
        headings.append("change")

    results_by_row = [[comparison.overall[name] for name in names]]
    for group in comparison.by_group[names[0]]:
        results_by_row.append([comparison.by_group[name][group] for name in names])
    rows = _table_row("th", headings)
    for results in results_by_row:
        unedited, *edited = results
        accuracies = [result.after for result in results]
        changes = [result.change for result in edited]
        rows += _table_row("td", [unedited.group, unedited.n_cases, *accuracies, *changes])

    judged_by = "margins" if comparison.margins else "replies"
    about = note(f"Accuracy of {judged_by}, with 95% intervals. {comparison.first_case}")
    return f'<div class="wb-box wb-tested"><table>{rows}</table>{about}</div>'


def _table_row(tag: str, cells: Iterable[object]) -> str:
    html = "".join(f'<{tag} style="padding:0 10px;text-align:right">{escape(str(cell))}</{tag}>' for cell in cells)
    return f"<tr>{html}</tr>"


def attribution_map(attribution: TokenAttribution) -> str:
    """A cell for each token and layer. Shades follow the square root, as one cell often dwarfs the rest."""
    scale = float(np.abs(attribution.by_token).max())
    n_layers = len(attribution.by_token)
    columns = "<col>" + f'<col style="width:{80 / n_layers:.2f}%">' * n_layers

    rows = ""
    for token, by_layer in zip(attribution.tokens, attribution.by_token.T, strict=True):
        cells = "".join(f"<td {_shade(value, scale, _SQUARE_ROOT)}></td>" for value in by_layer)
        rows += f"<tr><th>{_lone_token(token)}</th>{cells}</tr>"
    ticks = ""
    for layer in range(0, n_layers, _LAYERS_PER_TICK):
        ticks += f'<th colspan="{min(_LAYERS_PER_TICK, n_layers - layer)}">{layer}</th>'
    legend = ""
    for value in scale * np.array([-1, -0.25, 0, 0.25, 1]):
        legend += f"<span {_shade(value, scale, _SQUARE_ROOT)}>{value:+.2g}</span>"

    return (
        "<h4>Attribution by token and layer</h4>"
        + note("Blue supports the correct answer and orange the wrong one, with the edits in place.")
        + f'<div class="wb-scale wb-note">Contribution to the margin (square-root scale): {legend}</div>'
        + f'<div class="wb-map"><table>{columns}{rows}<tfoot><tr><th>layer&nbsp;</th>{ticks}</tr></tfoot></table></div>'
    )


def neuron_alone(neuron: Unit, tokens: list[str], activations: np.ndarray) -> str:
    """A neuron on the prompt, before there is an atlas."""
    scale = float(np.abs(activations[1:]).max(initial=0))  # the first token can dwarf the rest
    hint = note("Press Exemplars to see where it fires in a corpus. That takes a minute or two, once for each model.")
    return _on_prompt(neuron, tokens, activations, scale) + hint


def neuron_with_exemplars(
    profile: Profile, tokens: list[str], activations: np.ndarray, descriptions: Iterable[Description]
) -> str:
    """A neuron on the prompt, and a box for each of its signs."""
    scale = max(profile.positive.peak, -profile.negative.peak)
    boxes = "".join(_sign_box(profile, description) for description in descriptions)
    return _on_prompt(profile.neuron, tokens, activations, scale) + f'<div class="wb-pair">{boxes}</div>'


def _on_prompt(neuron: Unit, tokens: list[str], activations: np.ndarray, scale: float) -> str:
    return f"<h4>{neuron}</h4><div>On this prompt, unedited: {_shaded_tokens(tokens, activations, scale)}</div>"


def _sign_box(profile: Profile, description: Description) -> str:
    side = profile.side(description.sign)
    html = f"<h4>{'Positive' if side.sign > 0 else 'Negative'}, on {side.rate:.1%} of tokens</h4>"
    if description.guess:
        label_and_score = str(description).removeprefix(f"{description.name}: ")
        html += f'<div class="wb-label">Label: {escape(label_and_score)}</div>'
    if side.exemplars:
        html += f"<div>Promotes: {' · '.join(map(_lone_token, description.promotes))}</div>"
        html += f"<div>Suppresses: {' · '.join(map(_lone_token, description.suppresses))}</div>"
    else:
        html += note("It never had this sign in the atlas.")
    for exemplar in side.exemplars[:_MOST_EXEMPLARS]:
        shaded = _shaded_tokens(exemplar.tokens, exemplar.activations, abs(side.peak), exemplar.peak_index)
        html += f"<div><b>{exemplar.peak:+.2f}</b> {shaded}</div>"
    return f'<div class="wb-box wb-side">{html}</div>'


def code(source: str) -> str:
    """Python, with a button that copies it."""
    copy = "navigator.clipboard.writeText(this.nextElementSibling.textContent).then(() => this.innerText = 'Copied')"
    return (
        f'<h4>This state as Python</h4><button class="jupyter-button widget-button" onclick="{copy}">Copy</button>'
        f'<div class="wb-box wb-text wb-code" style="user-select:all">{escape(source)}</div>'
    )


def _text(text: str) -> str:
    """A user's or a model's text, on one line."""
    shown = escape(text).replace("\n", "↵")
    return f'<span class="wb-text">{shown}</span>'


def _lone_token(token: str) -> str:
    """A token as a short label that is never blank."""
    token = visible(token)
    if len(token) > _MOST_CHARACTERS:
        token = token[: _MOST_CHARACTERS - 1] + "…"
    return _text(token)


def _shaded_tokens(tokens: Iterable[str], values: Iterable[float], scale: float, peak_index: int | None = None) -> str:
    html = ""
    for place, (token, value) in enumerate(zip(tokens, values, strict=True)):
        css_class = "wb-peak" if place == peak_index else ""
        html += f'<span class="{css_class}" {_shade(value, scale)}>{_text(token)}</span>'
    return html


def _shade(value: float, scale: float, power: float = 1) -> str:
    """The attributes of an element whose colour shows a value. It is strongest from `scale` on."""
    strength = 0.0
    if scale and np.isfinite(value):
        strength = min(abs(value) / scale, 1) ** power
    colour = BLUE if value > 0 else ORANGE
    opacity = round(170 * strength)  # of 255, which leaves the text legible
    return f'style="background:{colour}{opacity:02x}" title="{value:+.3g}"'
