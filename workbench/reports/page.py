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
_LINK = re.compile(r"""(\]\(|\b(?:src|href)=["']|^\[[^\]]+\]: +)(<[^>#]+>|[^\s)"'#]+)""", re.MULTILINE)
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
    """`pictures` is the folder that the notebook's links to images start from."""
    notebook, figures = copy.deepcopy(notebook), 0
    for data in (output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])):
        if _PLOTLY in data:
            figures += 1
            options = {"full_html": False, "include_plotlyjs": False, "validate": False, "div_id": f"figure-{figures}"}
            data["text/html"] = plotly.io.to_html(dict(data.pop(_PLOTLY)), **options)
    resources = {"metadata": {"name": title, "path": str(pictures)}, "plotly": get_plotlyjs() if figures else ""}
    exporter = HTMLExporter(
        raw_template=_TEMPLATE, embed_images=True, exclude_input_prompt=True, exclude_output_prompt=True
    )
    return str(exporter.from_notebook_node(notebook, resources)[0])


def copy_linked_files(notebook: Any, start: Path, out: Path) -> list[str]:
    """Copy the files that the notebook's text links to into the report, and link to the copies. Returns the others."""
    missed = []
    copies: dict[Path, str] = {}

    def relink(match: re.Match[str]) -> str:
        path = Path(os.path.normpath(start / unquote(match[2].strip("<>"))))
        if not os.path.isfile(path) or path.stat().st_size > MAX_LINKED:  # noqa: PTH113 (it may be any address)
            if ":" not in match[2]:
                missed.append(match[2])
            return match[0]
        if path not in copies:
            name = f"{path.stem}.html" if path.suffix == ".md" else path.name
            copies[path] = f"{len(copies)}-{name}" if name in copies.values() else name
            _copy(path, out / FILES / copies[path])
        return f"{match[1]}{FILES}/{quote(copies[path])}"

    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _LINK.sub(relink, cell.source)
    return missed


def _copy(path: Path, to: Path) -> None:
    """Markdown becomes a page, so that a link can lead to a section. Its own links to files become text."""
    to.parent.mkdir(exist_ok=True)
    if path.suffix != ".md":
        shutil.copyfile(path, to)
        return
    text = _LINK_TO_A_FILE.sub(r"\1", path.read_text(encoding="utf-8-sig", errors="replace"))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(text)])
    to.write_text(page(notebook, path.stem, path.parent), encoding="utf-8")
