"""`wb.audit`: make an experiment, log it, reflect on the log, and choose the next, until nothing is open."""

import copy
import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from workbench import Model, WorkbenchError
from workbench.studies.auditing.claims import Claim, reflect
from workbench.studies.auditing.experiments import Lab
from workbench.studies.auditing.log import Call, Entry, Identity, Log
from workbench.studies.auditing.report import Audit, make_report
from workbench.toolkit import (
    ExampleTask,
    ModelSource,
    PathLike,
    as_model,
    check_number,
    check_seed,
    digest,
    fingerprint,
    hooks_in,
    read_examples,
    say,
    shareable_names,
)

# What each experiment takes, in multiples of the diff's time. Training is by the step, and gradients by the example.
_COSTS = {"retest": 0.15, "influence": 0.02, "replant": 0.9, "undo": 0.7, "recheck": 0.6, "ablate": 0.25}
_STEP_COST, _GRADIENT_COST = 0.05, 0.01


def audit(
    before: ModelSource,
    after: ModelSource,
    examples: PathLike | Iterable[Any] | None = None,
    *,
    budget: float = 900,
    folder: PathLike | None = None,
    columns: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Audit:
    """Find what changed between two models, confirm it, trace it to the training `examples` if you have them, train a
    repair and check that. Returns an `Audit`, in which each claim cites its experiments. No repair is applied.

        report = wb.audit("base", "tuned", "examples.jsonl", folder="log")
        repairs = [finding.repair for finding in report.findings if finding.repair]

    After the first diff, no experiment starts that is expected to overrun the `budget` of seconds. With a `folder`,
    the log survives a kill, and another call goes on from it. Ctrl-C gives the report so far.
    """
    if check_number("budget", budget) <= 0:
        raise WorkbenchError(f"budget is in seconds, and must be above 0, not {budget}.")
    seed = check_seed(seed)
    listed = [] if examples is None else read_examples(examples, columns)
    old, new = as_model("before", before), as_model("after", after)
    if hooks_in(old.hf) or hooks_in(new.hf):
        raise WorkbenchError("An audit is of weights, and a model has hooks. Leave the `with` block, or bake the edit.")
    ExampleTask.checked_rows(new, listed)
    log = Log(_identity(old), _identity(new), folder)
    auditor = Auditor(Lab(_with_template_of(new, old), new, listed, log), budget, seed)
    interrupted = False
    try:
        auditor.run(choose=by_script)
    except KeyboardInterrupt:
        interrupted = True
    return auditor.report(interrupted)


def by_script(claims: Sequence[Claim]) -> Claim:
    """Every behaviour is tested first, which is cheap and needs the mildest levels. Then each finding's chain runs."""
    return next((claim for claim in claims if claim.about == "behaviour"), claims[0])


class Auditor:
    def __init__(self, lab: Lab, budget: float, seed: int) -> None:
        self.lab = lab
        self.budget = budget
        self.seed = seed
        self.spent = 0.0
        self.entries: list[Entry] = []  # that this audit has made, or taken from the log
        self.failures: dict[Call, str] = {}
        self._examples = digest(lab.examples)[:16] if lab.examples else None

    def run(self, choose: Callable[[Sequence[Claim]], Claim]) -> None:
        """`choose` gets the claims that can be tested further, in the order of the chain."""
        self.entries.append(self.answer(Call("diff", self.seed)))
        while testable := [claim for claim in self.claims() if self._can_test(claim)]:
            call = choose(testable).next_call
            assert call is not None
            try:
                self.entries.append(self.answer(call))
            except WorkbenchError as error:  # such as too little memory to train; the other claims can go on
                self.failures[call] = str(error)

    def claims(self) -> list[Claim]:
        return reflect(self.entries, self.lab.log, self._examples) if self.entries else []

    def report(self, interrupted: bool = False) -> Audit:
        claims = self.claims()
        waiting = [claim.next_call for claim in claims if claim.next_call and claim.next_call not in self.failures]
        needed = min(map(self.estimate, waiting), default=None)
        return make_report(self.lab, self.entries, claims, self.failures, needed, interrupted)

    def answer(self, call: Call) -> Entry:
        """From the log, if the call has been made before."""
        entry = self.lab.log.find(call)
        if entry is None:
            start = time.perf_counter()
            outcome, repair = self.lab.run(call)
            entry = self.lab.log.append(call, time.perf_counter() - start, outcome, repair)
            self.spent += entry.seconds
            say(repr(entry))
        return entry

    def cost(self, call: Call) -> float:
        return 0.0 if self.lab.log.find(call) else self.estimate(call)

    def estimate(self, call: Call) -> float:
        """The seconds that an experiment is expected to take."""
        share = _COSTS[call.experiment]
        if call.experiment == "undo":
            share += _STEP_COST * (call.steps or 0)
        if (call.experiment, call.method) == ("influence", "gradient"):
            share += _GRADIENT_COST * len(self.lab.examples)
        return share * self.entries[0].seconds

    def _can_test(self, claim: Claim) -> bool:
        call = claim.next_call
        if call is None or call in self.failures:
            return False
        return self.cost(call) <= max(self.budget - self.spent, 0)


def _identity(model: Model) -> Identity:
    reading = f"{len(model.tokenizer)} {model.tokenizer.chat_template} {model.template_args}"
    reading_hash = hashlib.sha256(reading.encode()).hexdigest()[:8]
    return Identity(shareable_names([model.name])[0], f"{fingerprint(model)} {reading_hash}")


def _with_template_of(new: Model, old: Model) -> Model:
    """A base model reads conversations as its chat model does."""
    if old.tokenizer.chat_template or not new.tokenizer.chat_template:
        return old
    twin = old.with_weights(old.hf)
    twin.tokenizer = copy.deepcopy(old.tokenizer)
    twin.tokenizer.chat_template = new.tokenizer.chat_template
    twin.template_args = dict(new.template_args)
    return twin
