"""`wb.independence`: choose the tests, run them, and combine them."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from workbench.core.precision import without_autocast
from workbench.inputs.text import Text, read_text
from workbench.lineage.activations import StoredActivations, sample_pieces
from workbench.lineage.matching import FEWEST, Views, candidate_pairs, match_neurons, pair_log_p, screen
from workbench.lineage.permutation import copies_for, permutation_log_p
from workbench.lineage.report import CANNOT_RUN, Finding, Independence, deciding_test, swapped
from workbench.lineage.sources import Source
from workbench.lineage.statistics import bonferroni, fisher_log_p
from workbench.lineage.views import TESTS, by_activations, by_weights, why_not_applicable
from workbench.loading.load import ModelSource
from workbench.support.errors import (
    WorkbenchError,
    check_choice,
    check_choices,
    check_count,
    check_probability,
    check_seed,
)
from workbench.support.progress import progress
from workbench.support.storage import shareable_names

_DEFAULT = ("weights", "activations", "robust")  # cheapest first
_CHARACTERS = 8000  # of the text, for the tests that run the models


def independence(
    a: ModelSource,
    b: ModelSource,
    *,
    tests: str | Sequence[str] | None = None,
    blocks: str = "all",
    text: Text | None = None,
    alpha: float = 0.001,
    sampled_neurons: int | None = 512,
    seed: int = 0,
) -> Independence:
    """Tests whether two models, hub ids or folders were trained from independent initialisations.

        result = wb.independence("openai-community/gpt2", "distilbert/distilgpt2")
        result.log10_p, result.matches

    `tests` are among "weights", "activations", "robust" and "permutation". By default the first three run in turn,
    where they apply, until one finds the models related at the level `alpha`. The weight test alone never loads a
    checkpoint. `blocks` is "all" pairs, or those at the "same" position. `text`, by default the starter corpus, is
    what the models run on. `sampled_neurons` of each block are matched; None matches all, as the paper does.
    """
    with pair_tester(tests, blocks, text, alpha, sampled_neurons, seed) as own:
        return own.test_pair(Source(a), Source(b))


@contextmanager
def pair_tester(
    tests: str | Sequence[str] | None, blocks: str, text: Text | None, alpha: float, most: int | None, seed: int
) -> Iterator["PairTester"]:
    named = None if tests is None else check_choices("tests", tests, TESTS)
    check_choice("blocks", blocks, ("all", "same"))
    alpha = check_probability("alpha", alpha, 0.001)
    most = None if most is None else check_count("sampled_neurons", most, FEWEST)
    pieces = sample_pieces(read_text(text), _CHARACTERS)
    with tempfile.TemporaryDirectory(prefix="workbench-") as folder, without_autocast(torch.device("cpu")):
        yield PairTester(named, blocks == "all", pieces, alpha, most, check_seed(seed), Path(folder))


class _CannotRun(WorkbenchError):
    """A checkpoint can be read but not run, for want of memory or of a tokenizer."""


@dataclass
class PairTester:
    """Tests pairs of models with fixed settings, and keeps each model's activations so that it runs only once."""

    tests: list[str] | None
    all_pairs: bool
    pieces: list[str]
    alpha: float
    sampled_neurons: int | None
    seed: int
    folder: Path
    seen: dict[Source, StoredActivations] = field(default_factory=dict)

    def applicable(self, a: Source, b: Source) -> tuple[list[str], dict[str, str]]:
        """The tests that apply, and why each other one does not."""
        skipped = {test: reason for test in self.tests or _DEFAULT if (reason := why_not_applicable(test, a, b))}
        for test, reason in skipped.items() if self.tests else ():
            raise WorkbenchError(
                f"The {test} test does not apply to {a.name} and {b.name}: {reason}. "
                "Leave tests out, or choose 'activations' or 'robust'."
            )
        planned = [test for test in self.tests or _DEFAULT if test not in skipped]
        if "permutation" in planned:
            copies_for(self.alpha / len(planned))
        if {"activations", "robust"} & set(self.tests or planned[:1]):  # there is no weight test to fall back on
            a.check_runs()
            b.check_runs()
        return planned, skipped

    def test_pair(self, a: Source, b: Source) -> Independence:
        (planned, skipped), level = self.applicable(a, b), math.log10(self.alpha)
        flipped = a.anatomy.d_mlp < b.anatomy.d_mlp
        wide, narrow = (b, a) if flipped else (a, b)
        found: dict[str, Finding] = {}
        for test in planned:
            if not self.tests and any(bonferroni(each.log10_p, len(planned)) <= level for each in found.values()):
                skipped[test] = "an earlier test was enough"
                continue
            try:
                if finding := self._run(test, wide, narrow):
                    found[test] = finding
                else:
                    skipped[test] = f"no pair of blocks has {FEWEST} distinct live neurons"
            except _CannotRun as error:
                if self.tests or not found:
                    raise WorkbenchError(str(error)) from error
                skipped[test] = f"{CANNOT_RUN} {error}"
        if not found:
            reasons = "; ".join(dict.fromkeys(skipped.values()))
            raise WorkbenchError(f"No test applies to {a.name} and {b.name}: {reasons}. Give models with working MLPs.")

        test = deciding_test(found, len(planned), self.alpha)
        log10_p, table = bonferroni(found[test].log10_p, len(planned)), found[test].blocks
        pairs = [] if table is None or log10_p > level else [(i, j) for i, j in np.argwhere(table <= level).tolist()]
        widths = wide.anatomy.d_mlp, narrow.anatomy.d_mlp
        kept = []
        if pairs and widths[0] != widths[1]:
            views = self._views(test, wide, narrow)
            with progress("Tracing neurons", len(pairs), "pair") as bar:
                for pair in pairs:
                    kept.append(match_neurons(views, pair))
                    bar.update()
        first, second = shareable_names([wide.name, narrow.name])
        names = first, second
        result = Independence(names, log10_p, self.alpha, test, found, skipped, pairs, kept, widths)
        return swapped(result) if flipped else result

    def _run(self, test: str, wide: Source, narrow: Source) -> Finding | None:
        rng = np.random.default_rng([self.seed, TESTS.index(test)])
        if test == "permutation":
            log_p = permutation_log_p(wide, narrow, copies_for(self.alpha / len(self.tests or [])), rng)
            return None if log_p is None else Finding(log_p / math.log(10), exact=True)
        views = self._views(test, wide, narrow)
        similarity = screen(views, rng) if self.all_pairs else None
        same = [(block, block) for block in range(min(views.depths))]
        disjoint, others = (same, []) if similarity is None else candidate_pairs(similarity)
        tries = math.prod(views.depths) if self.all_pairs else len(same)
        table, independent = np.full(views.depths, np.nan), []
        with progress(f"Matching neurons ({test})", len(disjoint) + len(others), "pair") as bar:
            for pair in disjoint + others:
                if (log_p := pair_log_p(views, pair, self.sampled_neurons, rng)) is not None:
                    table[pair] = bonferroni(log_p / math.log(10), tries)
                    independent += [log_p] * (pair in disjoint)
                bar.update()
        if not independent:
            return None
        return Finding(fisher_log_p(independent) / math.log(10), test != "robust", table, similarity)

    def _views(self, test: str, wide: Source, narrow: Source) -> Views:
        if test == "weights":
            return by_weights(wide, narrow)
        return by_activations(wide, narrow, (self._activations(wide), self._activations(narrow)), test == "robust")

    def _activations(self, source: Source) -> StoredActivations:
        if source not in self.seen:
            try:
                model = source.model()
            except WorkbenchError as error:
                raise _CannotRun(str(error)) from error
            try:
                self.seen[source] = StoredActivations(model, self.pieces, Path(tempfile.mkdtemp(dir=self.folder)))
            except OSError as error:
                raise WorkbenchError(f"Cannot keep activations: {error}. Set TMPDIR to a disk with room.") from error
        return self.seen[source]
