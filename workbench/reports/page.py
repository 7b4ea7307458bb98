"""An executed notebook as one HTML page that needs no network."""

import copy
import os
import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import nbformat
import plotly.io
from nbconvert import HTMLExporter
from plotly.offline import get_plotlyjs

from workbench.reports.manifest import FILES

MAX_LINKED = 20_000_000  # bytes
# A link of Markdown's, an attribute of HTML's or a Markdown reference, and then its address up to any #section.
_LINK = re.compile(
    r"""(?P<opening>\]\(|\b(?:src|href)=["']|^\[[^\]]+\]: +)(?P<address><[^>#]+>|[^\s)"'#]+)""", re.MULTILINE
)
_LINK_TO_A_FILE = re.compile(r"(?<!!)\[([^\]]*)\]\((?!https?:|#)[^)]*\)")
_PLOTLY = "application/vnd.plotly.v1+json"
# The stock template fetches scripts from the web in these blocks.
_TEMPLATE = """{% extends "lab/index.html.j2" %}
{% block html_head_js %}<script>{{ resources.plotly | safe }}</script>{% endblock %}
{% block extra_css %}<style>.jp-InputArea-editor pre { white-space: pre-wrap; }</style>{% endblock %}
{% block jupyter_widgets %}{% endblock %}
{% block html_head_js_mathjax %}{% endblock %}
{% block html_head_js_mermaidjs %}{% endblock %}"""


def page(notebook: Any, title: str, pictures: Path) -> str:
    """The HTML. `pictures` is the folder that the notebook's links to images start from."""
    notebook = copy.deepcopy(notebook)
    n_figures = _figures_to_html(notebook)
    resources = {"metadata": {"name": title, "path": str(pictures)}, "plotly": get_plotlyjs() if n_figures else ""}
    exporter = HTMLExporter(
        raw_template=_TEMPLATE, embed_images=True, exclude_input_prompt=True, exclude_output_prompt=True
    )
    html, _ = exporter.from_notebook_node(notebook, resources)
    return str(html)


def _figures_to_html(notebook: Any) -> int:
    """Turns plotly's outputs, which nbconvert cannot show, into HTML. Returns how many there are."""
    n_figures = 0
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if _PLOTLY in data:
                n_figures += 1
                figure = dict(data.pop(_PLOTLY))
                data["text/html"] = plotly.io.to_html(
                    figure, full_html=False, include_plotlyjs=False, validate=False, div_id=f"figure-{n_figures}"
                )
    return n_figures


def copy_linked_files(notebook: Any, start: Path, out: Path) -> list[str]:
    """Copy the files that the notebook's text links to into the report, and link to the copies. Returns the others."""
    missed = []
    copy_names: dict[Path, str] = {}

    def relink(match: re.Match[str]) -> str:
        address = match["address"]
        path = Path(os.path.normpath(start / unquote(address.strip("<>"))))
        if not os.path.isfile(path) or path.stat().st_size > MAX_LINKED:  # noqa: PTH113 (it may be any address)
            if ":" not in address:  # one that leads to the web still works
                missed.append(address)
            return match[0]
        if path not in copy_names:
            name = f"{path.stem}.html" if path.suffix == ".md" else path.name
            if name in copy_names.values():
                name = f"{len(copy_names)}-{name}"
            copy_names[path] = name
            _copy_file(path, out / FILES / name)
        return f"{match['opening']}{FILES}/{quote(copy_names[path])}"

    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _LINK.sub(relink, cell.source)
    return missed


def _copy_file(path: Path, destination: Path) -> None:
    """Markdown becomes a page, so that a link can lead to a section. Its own links to files become text."""
    destination.parent.mkdir(exist_ok=True)
    if path.suffix != ".md":
        shutil.copyfile(path, destination)
        return
    text = _LINK_TO_A_FILE.sub(r"\1", path.read_text(encoding="utf-8-sig", errors="replace"))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(text)])
    destination.write_text(page(notebook, path.stem, path.parent), encoding="utf-8")
