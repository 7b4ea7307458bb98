"""An executed notebook as one HTML page that needs no network."""

import copy
from pathlib import Path
from typing import Any

import plotly.io
from nbconvert import HTMLExporter
from plotly.offline import get_plotlyjs

_PLOTLY = "application/vnd.plotly.v1+json"
# The stock template fetches scripts from the web in these blocks.
_TEMPLATE = """{% extends "lab/index.html.j2" %}
{% block html_head_js %}<script>{{ resources.plotly | safe }}</script>{% endblock %}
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
