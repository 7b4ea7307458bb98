"""Tests a tiny random model of every causal family in transformers, and writes docs/families.md. About six minutes.

    python benchmarks/families.py

It uses the builder and the references of the tests. It fails, and writes nothing, if any number is wrong.
"""

import argparse
import sys
import warnings
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import references  # noqa: E402
import shrinking  # noqa: E402
import tiny  # noqa: E402

import workbench as wb  # noqa: E402
from workbench.core import structure  # noqa: E402
from workbench.support.progress import progress  # noqa: E402
from workbench.support.storage import atomic_write  # noqa: E402

SITES = {
    "stream": structure.RESID_POST,
    "heads": structure.HEADS,
    "attention output": structure.ATTN_OUT,
    "neurons": structure.NEURONS,
    "MLP output": structure.MLP_OUT,
    "experts": structure.EXPERTS,
    "router": structure.ROUTER,
}
INSTRUMENTS = {
    "`wb.lens`": (references.check_lens, "its last layer gives stock's margin"),
    "`wb.attention`": (references.check_patterns, "the patterns equal those of stock eager attention"),
    "`wb.direct_effects`": (
        references.check_direct_effects,
        "the parts add up to stock's margin, or a note says why not",
    ),
    "patching q, k and v": (
        references.check_projections,
        "each head's columns are found, and patching them has an effect",
    ),
    "`wb.patch_paths`, circuits of edges": (
        references.check_edges,
        "replacing every edge gives the other prompt's output",
    ),
}
PAGE = """\
# Model families

`benchmarks/families.py` writes this page, from a tiny random model of each of the {total} causal families in
transformers {version}. Your own model may differ from its family's tiny one, so print it to see what works on it.
[models.md](models.md) explains the checks, and what to do when a part is not found.

Stock transformers runs {ran} of the tiny models. Of those, **{scored} score as stock does**, and the others are refused
because they are not causal. **{hooked} have neurons, heads or experts whose ablation equals editing the weights** (to
0.001 in a margin), **and whose attribution equals finite differences** (to 2%). Each kind of unit is tested on the one
with the largest attribution. Generation gives stock's tokens wherever stock generates.

In the table, "yes" means that the site exists in the layers that have such a part, and "off" that it failed a check. An
empty cell means that no such part was found. "Shares prefixes" makes scoring faster, and changes no result.

| families | {columns} | shares prefixes |
| --- | {rules} | --- |
{rows}

{others}

## Instruments

Of the families that have sites, each either passes an instrument's test or is refused by it with a reason. Probes need
only the stream, and circuits and explanations only their units.

| instrument | test | passes | refused |
| --- | --- | --- | --- |
{instruments}
"""


def stock_model(family):
    """None if it cannot be shrunk, or stock transformers cannot run it on text."""
    try:
        hf = shrinking.stock(family)
        with torch.no_grad():
            hf(input_ids=torch.arange(3, 20)[None], use_cache=False)
    except Exception:
        return None
    return hf


def generates(model):
    try:
        references.stock_replies(model)
    except Exception:
        return False
    return True


def examine(hf):
    """Its cells in the table, or the reason why it has none; and whether its units passed."""
    model = wb.load(hf, tiny.tokenizer())
    found = model.structure
    if generates(model):
        references.check_generation(model)
    if structure.SCORING in found.off:
        return f"Only generation works, because {found.off[structure.SCORING]}", False
    references.check_scoring(model)
    if structure.HOOKS in found.off:
        return f"Scoring and generation work, but there are no sites, because {found.off[structure.HOOKS]}", False
    references.check_positions(model)
    references.check_outputs(model)
    try:
        units = [references.check_units(model, kind) for kind in references.unit_kinds(model)]
    except wb.WorkbenchError as error:
        if "No gradient reaches" not in str(error):
            raise
        return "Scoring, generation and ablation work, but no gradient reaches the neurons", False
    off = {kind for _, kind in found.missing}
    cells = ["yes" if any(kind in own for own in found.places) else "off" * (kind in off) for kind in SITES.values()]
    return (*cells, "no" if structure.PACKING in found.off else "yes"), bool(units)


def try_instruments(hf):
    """Whether each passed. A refusal is a `WorkbenchError`; any other failure stops the script."""
    model, passed = wb.load(hf, tiny.tokenizer()), {}
    for name, (check, _) in INSTRUMENTS.items() if model.sites else ():
        try:
            check(model)
            passed[name] = True
        except wb.WorkbenchError:
            passed[name] = False
    return passed


def main(out):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    groups, untested, hooked, tried = {}, [], 0, {}
    with progress("Testing", len(shrinking.NAMES), "family") as bar:
        for family in shrinking.NAMES:
            if (hf := stock_model(family)) is None:
                untested.append(family)
            else:
                try:
                    cells, passed = examine(hf)
                    tried[family] = try_instruments(hf) if isinstance(cells, tuple) else {}
                except Exception as error:
                    raise SystemExit(f"{family} failed: {error!r}") from error
                groups.setdefault(cells, []).append(family)
                hooked += passed
            bar.update()
    ran = len(shrinking.NAMES) - len(untested)
    groups["Not tested, because the script builds no tiny model that stock transformers runs on text"] = untested
    named = {
        key: ", ".join(f"`{each}`" for each in own) for key, own in sorted(groups.items(), key=lambda x: -len(x[1]))
    }
    instruments = []
    for name, (_, test) in INSTRUMENTS.items():
        refused = ", ".join(f"`{family}`" for family, own in tried.items() if own.get(name) is False)
        instruments.append(f"| {name} | {test} | {sum(own.get(name, 0) for own in tried.values())} | {refused} |")
    page = PAGE.format(
        instruments="\n".join(instruments),
        total=len(shrinking.NAMES),
        version=transformers.__version__,
        ran=ran,
        scored=ran - sum(len(own) for key, own in groups.items() if str(key).startswith("Only")),
        hooked=hooked,
        columns=" | ".join(SITES),
        rules=" | ".join(["---"] * len(SITES)),
        rows="\n".join(f"| {own} | {' | '.join(key)} |" for key, own in named.items() if isinstance(key, tuple)),
        others="\n".join(f"- {key}: {own}." for key, own in named.items() if isinstance(key, str)),
    )
    with atomic_write(out, overwrite=True) as draft:
        draft.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "families.md")
    main(parser.parse_args().out)
