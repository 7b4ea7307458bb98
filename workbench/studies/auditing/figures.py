"""An audit's experiments in time, each in the colour of its claim's verdict."""

import plotly.graph_objects as go

from workbench.studies.auditing.report import Audit
from workbench.toolkit import BLUE, GREY, ORANGE, apply_style, draw, label

_COLOURS = {"confirmed": BLUE, "refuted": ORANGE, "no verdict": GREY}


@draw.register
def audit_figure(result: Audit) -> go.Figure:
    verdicts: dict[int, str] = {}
    for finding in result:
        for claim in finding.claims:
            if claim.verdict != "open":
                verdicts |= {entry.number: claim.verdict for entry in claim.evidence}
    frame = result.log.to_frame()
    frame["start"] = frame["seconds"].cumsum() - frame["seconds"]
    frame["verdict"] = [verdicts.get(number, "no verdict") for number in frame["entry"]]

    figure = go.Figure()
    for verdict, colour in _COLOURS.items():
        own = frame[frame["verdict"] == verdict]
        figure.add_bar(
            x=own["seconds"],
            y=own.index,
            base=own["start"],
            orientation="h",
            width=0.7,
            name=verdict,
            marker_color=colour,
            hovertext=[label(summary, 140) for summary in own["summary"]],
            hoverinfo="text",
        )
    names = [f"[{number}] {call}" for number, call in zip(frame["entry"], frame["call"], strict=True)]
    figure.update_yaxes(tickvals=list(frame.index), ticktext=names, autorange="reversed")
    figure.update_layout(xaxis_title="seconds", barmode="overlay", legend_title="its claim is")
    how = "Each bar is one experiment of the log, from its start to its end."
    return apply_style(figure, "How the audit spent its time", how, 200 + 26 * len(frame))
