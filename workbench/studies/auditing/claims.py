"""Reflection: the experiments so far become claims, each open, confirmed or refuted, and each with its evidence.

The k-th test in a log must pass at the level 0.05 / (k (k + 1)). These add up to 0.05 however many there are, so
that is the most that chance has of confirming any claim.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from workbench.studies.auditing.experiments import METHODS, N_NEURONS, STEPS
from workbench.studies.auditing.log import Call, Entry

FALSE_ALARMS = 0.05
Verdict = Literal["open", "confirmed", "refuted"]
About = Literal["behaviour", "rows", "repair", "neurons"]


@dataclass(frozen=True)
class Claim:
    """A hypothesis about one finding. It holds if each of its experiments supports it."""

    finding: int
    about: About
    text: str
    verdict: Verdict
    evidence: list[Entry]
    next_call: Call | None  # that would test it further


def reflect(entries: Sequence[Entry], log: Iterable[Entry], examples: str | None) -> list[Claim]:
    """The claims, by finding and in the order of the chain.

    `entries` are those of the log that this audit uses, and the first is its diff. `examples` is their hash.
    """
    first = entries[0]
    made = {entry.call: entry for entry in entries}
    levels = {}
    for count, entry in enumerate((entry for entry in log if entry.outcome.p_value is not None), 1):
        levels[entry.call] = FALSE_ALARMS / (count * (count + 1))

    claims = []
    for number, finding in enumerate(first.outcome.findings):
        call = Call("retest", first.call.seed, number)
        claims.append(_judge("behaviour", finding.headline, [call], made, levels))
        if claims[-1].verdict != "confirmed":
            continue

        rows = []
        for method in METHODS if examples else ():
            ranking = replace(call, experiment="influence", method=method, examples=examples)
            calls = [ranking, replace(ranking, experiment="replant")]
            rows.append(_judge("rows", f"The rows that {method} ranks first teach it", calls, made, levels))
        claims += _until_one_holds(rows)

        # A repair can learn from rows once they are confirmed, and is trained for longer only if it has failed.
        sources = [claim.evidence[0].call for claim in rows if claim.verdict == "confirmed"]
        repairs = []
        for source in [*sources, call]:
            for steps in STEPS:
                undoing = replace(source, experiment="undo", steps=steps)
                calls = [undoing, replace(undoing, experiment="recheck")]
                repairs.append(_judge("repair", "An adapter undoes it, and changes little else", calls, made, levels))
                if repairs[-1].verdict != "refuted":
                    break
        claims += _until_one_holds(repairs)
        ablating = replace(call, experiment="ablate")
        claims.append(_judge("neurons", f"{N_NEURONS} neurons carry much of it", [ablating], made, levels))
    return claims


def _judge(
    about: About, text: str, calls: Sequence[Call], made: Mapping[Call, Entry], levels: Mapping[Call, float]
) -> Claim:
    finding = calls[0].finding
    assert finding is not None
    evidence: list[Entry] = []
    for call in calls:
        if call not in made:
            return Claim(finding, about, text, "open", evidence, call)
        evidence.append(made[call])
        outcome = made[call].outcome
        if not outcome.large_enough or (outcome.p_value is not None and outcome.p_value > levels[call]):
            return Claim(finding, about, text, "refuted", evidence, None)
    return Claim(finding, about, text, "confirmed", evidence, None)


def _until_one_holds(rivals: list[Claim]) -> list[Claim]:
    """Once one is confirmed, those that are open are dropped."""
    if any(claim.verdict == "confirmed" for claim in rivals):
        return [claim for claim in rivals if claim.verdict != "open"]
    return rivals
