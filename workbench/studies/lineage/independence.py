"""`wb.independence`: choose the tests, run them, and combine them."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from workbench import WorkbenchError
from workbench.studies.lineage.activations import StoredActivations, sample_pieces
from workbench.studies.lineage.matching import FEWEST_NEURONS, BlockPair, matching_test, trace_neurons
from workbench.studies.lineage.permutation import copies_for, permutation_test
from workbench.studies.lineage.report import CANNOT_RUN, Finding, Independence, swapped
from workbench.studies.lineage.sources import ComparedModel
from workbench.studies.lineage.statistics import bonferroni
from workbench.studies.lineage.views import Views, by_activations, by_weights
from workbench.toolkit import (
    ModelSource,
    Text,
    check_choice,
    check_choices,
    check_count,
    check_probability,
    check_seed,
    progress,
    read_text,
    shareable_names,
    without_autocast,
)

_TESTS = ("weights", "activations", "robust", "permutation")
_DEFAULT_TESTS = ("weights", "activations", "robust")  # cheapest first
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
    """Tests whether two models, hub ids or folders were trained from independent initialisations. It returns a p-value,
    and the blocks that correspond if they were not.

        result = wb.independence("openai-community/gpt2", "distilbert/distilgpt2")
        result.log10_p, result.matches

    `tests` are among "weights", "activations", "robust" and "permutation". By default the first three run in turn,
    where they apply, until one finds the models related at the level `alpha`. The weight test alone never loads a
    checkpoint. `blocks` is "all" pairs, or those at the "same" position. `text`, by default the starter corpus, is
    what the models run on. `sampled_neurons` of each block are matched; None matches all, as the paper does.
    """
    with pair_tester(tests, blocks, text, alpha, sampled_neurons, seed) as tester:
        return tester.test_pair(ComparedModel(a), ComparedModel(b))


@contextmanager
def pair_tester(
    tests: str | Sequence[str] | None,
    blocks: str,
    text: Text | None,
    alpha: float,
    sampled_neurons: int | None,
    seed: int,
) -> Iterator["PairTester"]:
    """A tester with the user's settings, checked. The activations that it stores are deleted after the block."""
    named_tests = [] if tests is None else check_choices("tests", tests, _TESTS)
    check_choice("blocks", blocks, ("all", "same"))
    alpha = check_probability("alpha", alpha, 0.001)
    if sampled_neurons is not None:
        sampled_neurons = check_count("sampled_neurons", sampled_neurons, FEWEST_NEURONS)
    pieces = sample_pieces(read_text(text), _CHARACTERS)
    with tempfile.TemporaryDirectory(prefix="workbench-") as folder, without_autocast(torch.device("cpu")):
        yield PairTester(
            named_tests=named_tests,
            all_pairs=blocks == "all",
            pieces=pieces,
            alpha=alpha,
            sampled_neurons=sampled_neurons,
            seed=check_seed(seed),
            folder=Path(folder),
        )


class _CannotRun(WorkbenchError):
    """A checkpoint can be read but not run, for want of memory or of a tokenizer."""


@dataclass
class PairTester:
    """Tests pairs of models with fixed settings, and keeps each model's activations so that it runs only once."""

    named_tests: list[str]  # all of these must run. With none, the default tests run until one is significant
    all_pairs: bool  # of blocks, or only those at the same position
    pieces: list[str]  # of the text
    alpha: float
    sampled_neurons: int | None
    seed: int
    folder: Path
    _stored: dict[ComparedModel, StoredActivations] = field(default_factory=dict)

    def plan(self, a: ComparedModel, b: ComparedModel) -> tuple[list[str], dict[str, str]]:
        """The tests that apply, and why each other one does not. It fails for what can be refused before any work."""
        planned = []
        skipped = {}
        for test in self.named_tests or _DEFAULT_TESTS:
            reason = _why_not_applicable(test, a, b)
            if reason is None:
                planned.append(test)
            elif self.named_tests:
                raise WorkbenchError(
                    f"The {test} test does not apply to {a.name} and {b.name}: {reason}. "
                    "Leave tests out, or choose 'activations' or 'robust'."
                )
            else:
                skipped[test] = reason
        if "permutation" in planned:
            self._permutation_copies()  # it fails if the level is out of reach
        # The default tests can do without running the models, if they have the weight test to fall back on.
        essential = self.named_tests or planned[:1]
        if "activations" in essential or "robust" in essential:
            a.check_runs()
            b.check_runs()
        return planned, skipped

    def test_pair(self, a: ComparedModel, b: ComparedModel) -> Independence:
        planned, skipped = self.plan(a, b)
        is_swapped = a.anatomy.d_mlp < b.anatomy.d_mlp
        wide, narrow = (b, a) if is_swapped else (a, b)
        findings, not_run = self._run_in_turn(planned, wide, narrow)
        skipped |= not_run
        if not findings:
            reasons = "; ".join(dict.fromkeys(skipped.values()))
            raise WorkbenchError(f"No test applies to {a.name} and {b.name}: {reasons}. Give models with working MLPs.")

        test = self._deciding_test(findings, tries=len(planned))
        matches = self._matching_blocks(findings[test], tries=len(planned))
        wide_name, narrow_name = shareable_names([wide.name, narrow.name])
        result = Independence(
            names=(wide_name, narrow_name),
            log10_p=bonferroni(findings[test].log10_p, len(planned)),
            alpha=self.alpha,
            test=test,
            tests=findings,
            skipped=skipped,
            matches=matches,
            kept=self._kept_neurons(test, wide, narrow, matches),
            widths=(wide.anatomy.d_mlp, narrow.anatomy.d_mlp),
        )
        return swapped(result) if is_swapped else result

    def _run_in_turn(
        self, planned: list[str], wide: ComparedModel, narrow: ComparedModel
    ) -> tuple[dict[str, Finding], dict[str, str]]:
        """What each test found, and why each other one found nothing."""
        findings: dict[str, Finding] = {}
        skipped = {}
        for test in planned:
            is_settled = any(self._is_significant(finding, len(planned)) for finding in findings.values())
            if is_settled and not self.named_tests:
                skipped[test] = "an earlier test was enough"
                continue
            try:
                finding = self._run(test, wide, narrow)
            except _CannotRun as error:
                if self.named_tests or not findings:
                    raise WorkbenchError(str(error)) from error
                skipped[test] = f"{CANNOT_RUN} {error}"
                continue
            if finding is None:
                skipped[test] = f"no pair of blocks has {FEWEST_NEURONS} distinct live neurons"
            else:
                findings[test] = finding
        return findings, skipped

    def _run(self, test: str, wide: ComparedModel, narrow: ComparedModel) -> Finding | None:
        rng = np.random.default_rng([self.seed, _TESTS.index(test)])
        if test == "permutation":
            return permutation_test(wide, narrow, self._permutation_copies(), rng)
        return matching_test(
            self._views(test, wide, narrow),
            all_pairs=self.all_pairs,
            sampled_neurons=self.sampled_neurons,
            rng=rng,
            label=f"Matching neurons ({test})",
        )

    def _permutation_copies(self) -> int:
        return copies_for(self.alpha / len(self.named_tests))

    def _is_significant(self, finding: Finding, tries: int) -> bool:
        return bonferroni(finding.log10_p, tries) <= math.log10(self.alpha)

    def _deciding_test(self, findings: dict[str, Finding], tries: int) -> str:
        """The test to report: the strongest exact one that is significant, or else the strongest."""
        exact = [test for test, finding in findings.items() if finding.exact and self._is_significant(finding, tries)]
        return min(exact or findings, key=lambda test: findings[test].log10_p)

    def _matching_blocks(self, finding: Finding, tries: int) -> list[BlockPair]:
        if finding.blocks is None or not self._is_significant(finding, tries):
            return []
        significant = np.argwhere(finding.blocks <= math.log10(self.alpha))
        return [(wide_block, narrow_block) for wide_block, narrow_block in significant.tolist()]

    def _kept_neurons(
        self, test: str, wide: ComparedModel, narrow: ComparedModel, matches: list[BlockPair]
    ) -> list[list[int | None]]:
        """If one model has lost neurons, where those of each matching block came from."""
        if not matches or wide.anatomy.d_mlp == narrow.anatomy.d_mlp:
            return []
        views = self._views(test, wide, narrow)
        kept = []
        with progress("Tracing neurons", len(matches), "pair") as bar:
            for pair in matches:
                kept.append(trace_neurons(views, pair))
                bar.update()
        return kept

    def _views(self, test: str, wide: ComparedModel, narrow: ComparedModel) -> Views:
        if test == "weights":
            return by_weights(wide, narrow)
        return by_activations(wide, narrow, self._activations(wide), self._activations(narrow), robust=test == "robust")

    def _activations(self, compared: ComparedModel) -> StoredActivations:
        if compared in self._stored:
            return self._stored[compared]
        try:
            model = compared.loaded()
        except WorkbenchError as error:
            raise _CannotRun(str(error)) from error
        try:
            folder = Path(tempfile.mkdtemp(dir=self.folder))
            self._stored[compared] = StoredActivations(model, self.pieces, folder, compared.anatomy.spec.gated)
        except OSError as error:
            raise WorkbenchError(f"Cannot keep activations: {error}. Set TMPDIR to a disk with room.") from error
        return self._stored[compared]


def _why_not_applicable(test: str, a: ComparedModel, b: ComparedModel) -> str | None:
    one, other = a.anatomy, b.anatomy
    if test in ("weights", "permutation") and one.d_model != other.d_model:
        return f"the models have {one.d_model} and {other.d_model} channels"
    if test == "permutation" and (one.d_mlp != other.d_mlp or one.spec.gated != other.spec.gated):
        return "the models' MLPs differ in shape"
    return None
