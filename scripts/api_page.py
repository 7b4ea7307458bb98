"""Writes docs/api.md from the docstrings of the public names. Run it with `make docs`.

Each name gets its signature and the first paragraph of its docstring. A class also gets its "Attributes:" section.
"""

import inspect
import re
from pathlib import Path

import workbench as wb

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API

This page lists every public name. It is made from the docstrings, and `help(wb.score)` shows one in full. Arguments
after `*` must be given by name. Names, attributes and JSON keys that the manual does not mention may change.

Results print readably, and have `to_frame()` for pandas, `to_dict()` for JSON and `to_csv(path, *, overwrite)` for a
spreadsheet, which puts an apostrophe before text that would run as a formula. Those that are indexed by name also take
`in`, `len` and iteration. Long work shows progress on standard error, which `TQDM_DISABLE=1` hides.
"""
# The heading for each package, in the order of the page. A study that is not listed goes last, under its own name.
HEADINGS = {
    "model": "Models",
    "cases": "Cases",
    "measure": "Measuring",
    "causal": "Attributing and intervening",
    "training": "Training",
    "support": "Figures, data and errors",
    "repair": "Repair",
    "instruments": "Instruments",
    "circuits": "Circuits",
    "hypotheses": "Hypotheses",
    "meanings": "What neurons mean",
    "explorer": "The explorer",
    "pruning": "Smaller models",
    "training_data": "Training data",
    "diffs": "What a fine-tune changed",
    "auditing": "The audit",
    "attacks": "Adversarial suffixes",
    "lineage": "Lineage",
    "memorization": "Memorization",
}
BUILT_BY_USERS = ("Case", "Neuron", "Head", "Expert", "RouterScore", "Feature")


def arguments(function):
    """The signature without annotations."""
    hidden = ("source",) if function is wb.Case else ("self",)
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if name not in hidden
    ]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def describe_attribute(owner, name):
    member = getattr(owner, name, None)
    if not re.fullmatch(r"\w+", name):  # such as [unit], for indexing
        return f"`{name}`"
    return f"`.{name}{arguments(member)}`" if inspect.isroutine(member) else f"`.{name}`"


def describe(name):
    value = getattr(wb, name)
    summary, _, rest = inspect.getdoc(value).partition("\n\n")
    is_called = not inspect.isclass(value) or name in BUILT_BY_USERS
    lines = [f"- **`wb.{name}{arguments(value) if is_called else ''}`** {' '.join(summary.split())}"]
    section = rest.partition("Attributes:\n")[2].partition("\n\n")[0]
    for entry in re.split(r"\n(?= {4}\S)", section) if section else []:
        names, _, text = " ".join(entry.split()).partition(": ")
        shown = ", ".join(describe_attribute(value, name) for name in names.split(", "))
        lines.append(f"  - {shown}: {text}")
    return "\n".join(lines)


def make_page():
    by_package = {package: [] for package in HEADINGS}
    for name in wb.__all__:
        module = getattr(wb, name).__module__
        package = module.removeprefix("workbench.").removeprefix("studies.").partition(".")[0]
        by_package.setdefault(package, []).append(name)
    sections = [INTRODUCTION]
    for package, names in by_package.items():
        names.sort(key=lambda name: (name[0].isupper(), name))  # functions first
        if names:
            entries = "\n".join(describe(name) for name in names)
            sections.append(f"## {HEADINGS.get(package, package.capitalize())}\n\n{entries}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(make_page(), encoding="utf-8")
