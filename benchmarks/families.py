"""Tests a tiny random model of every causal family in transformers, and writes docs/families.csv. About six minutes.

    python benchmarks/families.py

It uses the builder and the references of the tests. It fails, and writes nothing, if any number is wrong. The counts
that it prints are those of docs/results.md.
"""

import argparse
import csv
import sys
import warnings
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import references
import shrinking
import tiny

import workbench as wb
from workbench.model.structure import HOOKS, PACKING, SCORING, Kind
from workbench.support.progress import progress
from workbench.support.storage import atomic_write

SITES = {
    "stream": Kind.RESID_POST,
    "heads": Kind.HEADS,
    "attention output": Kind.ATTN_OUT,
    "neurons": Kind.NEURONS,
    "MLP output": Kind.MLP_OUT,
    "experts": Kind.EXPERTS,
    "router": Kind.ROUTER,
}
INSTRUMENTS = {
    "lens": references.check_lens,
    "attention": references.check_patterns,
    "direct effects": references.check_direct_effects,
    "patching q k v": references.check_projections,
    "path patching": references.check_edges,
}
COLUMNS = ["family", *SITES, "shares prefixes", *INSTRUMENTS, "note"]
UNTESTED = "Not tested, because the script builds no tiny model that stock transformers runs on text"
UNSCORED = "Only generation works"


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
    """Its cells by column, or a note on why it has none; and whether its units passed."""
    model = wb.load(hf, tiny.tokenizer())
    found = model.structure
    if generates(model):
        references.check_generation(model)
    if SCORING in found.off:
        return {"note": f"{UNSCORED}, because {found.off[SCORING]}"}, False
    references.check_scoring(model)
    if HOOKS in found.off:
        return {"note": f"Scoring and generation work, but there are no sites, because {found.off[HOOKS]}"}, False
    references.check_positions(model)
    references.check_outputs(model)
    try:
        units = [references.check_units(model, kind) for kind in references.unit_kinds(model)]
    except wb.WorkbenchError as error:
        if "No gradient reaches" not in str(error):
            raise
        return {"note": "Scoring, generation and ablation work, but no gradient reaches the neurons"}, False
    off = {kind for _, kind in found.missing}
    cells = {"shares prefixes": "no" if PACKING in found.off else "yes"}
    for column, kind in SITES.items():
        if any(kind in layer_sites for layer_sites in found.sites):
            cells[column] = "yes"
        elif kind in off:
            cells[column] = "off"
    return cells | try_instruments(hf), bool(units)


def try_instruments(hf):
    """Whether each passed. A refusal is a `WorkbenchError`; any other failure stops the script."""
    model, cells = wb.load(hf, tiny.tokenizer()), {}
    for name, check in INSTRUMENTS.items() if model.sites else ():
        try:
            check(model)
            cells[name] = "yes"
        except wb.WorkbenchError:
            cells[name] = "no"
    return cells


def main(out):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    rows, hooked = [], 0
    with progress("Testing", len(shrinking.NAMES), "family") as bar:
        for family in sorted(shrinking.NAMES):
            if (hf := stock_model(family)) is None:
                cells = {"note": UNTESTED}
            else:
                try:
                    cells, passed = examine(hf)
                except Exception as error:
                    raise SystemExit(f"{family} failed: {error!r}") from error
                hooked += passed
            rows.append({"family": family, **cells})
            bar.update()
    with atomic_write(out, overwrite=True) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    notes = [row.get("note", "") for row in rows]
    ran = len(rows) - notes.count(UNTESTED)
    scored = ran - sum(note.startswith(UNSCORED) for note in notes)
    print(f"Of {len(rows)} families in transformers {transformers.__version__}, stock transformers runs {ran}.")
    print(f"{scored} score as stock does, and {hooked} have units whose ablation and attribution pass.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "families.csv")
    main(parser.parse_args().out)
