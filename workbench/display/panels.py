"""The explorer's panels as HTML. Colours are translucent and text inherits its own, so any theme stays legible."""

from collections.abc import Iterable
from html import escape

import numpy as np

from workbench.causal.edits import Edit
from workbench.causal.units import Unit
from workbench.display.exploration import Behaviour, TokenAttribution
from workbench.display.style import BLUE, ORANGE, visible
from workbench.meanings.atlas import Profile
from workbench.meanings.descriptions import Description
from workbench.repair.comparison import EditComparison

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
.wb-peak { text-decoration: underline; }
</style>"""


def _text(text: str) -> str:
    return f'<span class="wb-text">{escape(text).replace(chr(10), "↵")}</span>'


def _short(token: str) -> str:
    """A token as a label that is never blank."""
    token = visible(token)
    return token if len(token) <= 16 else token[:15] + "…"


def _shade(value: float, scale: float, power: float = 1) -> str:
    strength = min(abs(value) / scale, 1) ** power if scale and np.isfinite(value) else 0
    return f'style="background:{BLUE if value > 0 else ORANGE}{round(170 * strength):02x}" title="{value:+.3g}"'


def _shaded(tokens: Iterable[str], values: Iterable[float], scale: float, peak: int | None = None) -> str:
    return "".join(
        f'<span class="{"wb-peak" * (place == peak)}" {_shade(value, scale)}>{_text(token)}</span>'
        for place, (token, value) in enumerate(zip(tokens, values, strict=True))
    )


def note(text: str) -> str:
    return f'<div class="wb-note">{escape(text)}</div>'


def error(text: str) -> str:
    return f'<div class="wb-error" role="alert">{escape(text)}</div>'


def chosen(neuron: Unit | None) -> str:
    return f'<div class="wb-chosen">{f"Chosen: <b>{neuron}</b>" if neuron else "No neuron chosen"}</div>'


def outcome(before: Behaviour, after: Behaviour | None, edit: Edit) -> str:
    edits = ", ".join(f"{neuron} × {scale:g}" for neuron, scale, _ in edit)
    edited = _behaviour(after) if after else note("Choose a neuron below, then ablate or scale it.")
    return (
        f'<div class="wb-pair"><div class="wb-box wb-before"><h4>Before</h4>{_behaviour(before)}</div>'
        f'<div class="wb-box wb-after"><h4>After {edits}</h4>{edited}</div></div>'
    )


def tested(found: EditComparison) -> str:
    """Accuracy by group, without the edits and with them."""
    columns = [[found.overall[name], *found.by_group[name].values()] for name in found.overall]
    heads = ["group", "cases", *found.overall, *["change"] * (len(columns) > 1)]
    rows = [
        [own[0].group, own[0].n_cases, *(each.after for each in own), *(each.change for each in own[1:])]
        for own in zip(*columns, strict=True)
    ]
    lines = (
        "<tr>"
        + "".join(f'<{tag} style="padding:0 10px;text-align:right">{escape(str(cell))}</{tag}>' for cell in row)
        + "</tr>"
        for tag, row in [("th", heads), *(("td", row) for row in rows)]
    )
    about = f"Accuracy of {'margins' if found.margins else 'replies'}, with 95% intervals. {found.first_case}"
    return f'<div class="wb-box wb-tested"><table>{"".join(lines)}</table>{note(about)}</div>'


def _behaviour(found: Behaviour) -> str:
    top = " ".join(
        f'<span style="margin-right:8px"><span class="wb-token" {_shade(p, 1)}>{_text(_short(t))}</span>'
        f"&nbsp;{p:.0%}</span>"
        for t, p in found.top
    )
    verdict = "the correct answer wins" if found.margin > 0 else "the wrong answer wins"
    return (
        f"<div>Reply: {_text(found.reply)}</div><div>Margin <b>{found.margin:+.2f}</b>: {verdict}</div>"
        f"{note('Top tokens where the answers part:')}<div>{top}</div>"
    )


def attribution_map(found: TokenAttribution) -> str:
    """Shades follow the square root, as one cell often dwarfs the rest."""
    scale = float(np.abs(found.by_token).max())
    layers = len(found.by_token)
    rows = ""
    for token, values in zip(found.tokens, found.by_token.T, strict=True):
        cells = "".join(f"<td {_shade(value, scale, 0.5)}></td>" for value in values)
        rows += f"<tr><th>{_text(_short(token))}</th>{cells}</tr>"
    ticks = "".join(f'<th colspan="{min(5, layers - at)}">{at}</th>' for at in range(0, layers, 5))
    columns = "<col>" + f'<col style="width:{80 / layers:.2f}%">' * layers
    marks = scale * np.array([-1, -0.25, 0, 0.25, 1])
    steps = "".join(f"<span {_shade(value, scale, 0.5)}>{value:+.2g}</span>" for value in marks)
    return (
        "<h4>Attribution by token and layer</h4>"
        + note("Blue supports the correct answer and orange the wrong one, with the edits in place.")
        + f'<div class="wb-scale wb-note">Contribution to the margin (square-root scale): {steps}</div>'
        + f'<div class="wb-map"><table>{columns}{rows}<tfoot><tr><th>layer&nbsp;</th>{ticks}</tr></tfoot></table></div>'
    )


def neuron(tokens: list[str], values: np.ndarray, profile: Profile, sides: Iterable[Description]) -> str:
    scale = max(profile.positive.peak, -profile.negative.peak)
    boxes = "".join(_side(profile, side) for side in sides)
    here = _shaded(tokens, values, scale)
    return f'<h4>{profile.neuron}</h4><div>On this prompt, unedited: {here}</div><div class="wb-pair">{boxes}</div>'


def neuron_alone(unit: Unit, tokens: list[str], values: np.ndarray) -> str:
    """Before there is an atlas. The first token, which can dwarf the rest, does not set the scale."""
    here = _shaded(tokens, values, float(np.abs(values[1:]).max(initial=0)))
    more = note("Press Exemplars to see where it fires in a corpus. That takes a minute or two, once for each model.")
    return f"<h4>{unit}</h4><div>On this prompt, unedited: {here}</div>{more}"


def _side(profile: Profile, found: Description) -> str:
    side = profile.side(found.sign)
    head = f"<h4>{'Positive' if side.sign > 0 else 'Negative'}, on {side.rate:.1%} of tokens</h4>"
    if found.guess:
        head += f'<div class="wb-label">Label: {escape(str(found).split(": ", 1)[1])}</div>'
    lines = [
        f"<div><b>{each.activations[each.peak_index]:+.2f}</b> "
        f"{_shaded(each.tokens, each.activations, abs(side.peak), each.peak_index)}</div>"
        for each in side.exemplars[:6]
    ]
    effects = [
        f"<div>{name}: {' · '.join(_text(_short(token)) for token in tokens)}</div>"
        for name, tokens in (("Promotes", found.promotes), ("Suppresses", found.suppresses))
    ]
    body = "".join([*effects, *lines]) if lines else note("It never had this sign in the atlas.")
    return f'<div class="wb-box wb-side">{head}{body}</div>'


def code(source: str) -> str:
    copy = "navigator.clipboard.writeText(this.nextElementSibling.textContent).then(() => this.innerText = 'Copied')"
    return (
        f'<h4>This state as Python</h4><button class="jupyter-button widget-button" onclick="{copy}">Copy</button>'
        f'<div class="wb-box wb-text wb-code" style="user-select:all">{escape(source)}</div>'
    )
