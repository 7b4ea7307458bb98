"""Fits one hypothesis to the model, and tests it against its controls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench import Repair, WorkbenchError
from workbench.studies.hypotheses.hypothesis import Predictions
from workbench.studies.hypotheses.pairs import MIN_PAIRS, Pair, draw_pairs
from workbench.studies.hypotheses.recording import Place, Recording
from workbench.studies.hypotheses.report import ARBITRARY, RANDOM, HypothesisTest, Mediation, Point
from workbench.studies.hypotheses.shares import Group, find_readers, find_writers
from workbench.studies.hypotheses.subspace import Subspace, origin_of
from workbench.studies.hypotheses.swaps import Swaps
from workbench.studies.hypotheses.sweep import Sweep, shortlist
from workbench.toolkit import MarginTask, bootstrap_change, bootstrap_rate, prompt_text, set_numbers

MAX_CASES = (128, 64, 128)  # of the search, validation and held-out cases, from which pairs are drawn
N_PAIRS = (384, 64, 128)
_AS_GOOD = 0.03  # in validation accuracy, by which an earlier place may fall short
_UNIT_PAIRS = 32  # that rank the writers and readers, and that test them


class _Pairs(NamedTuple):
    search: list[Pair]
    validation: list[Pair]
    held_out: list[Pair]


class _Fit(NamedTuple):
    place: Place
    basis: Tensor
    estimates: np.ndarray  # [layer, slot], from the sweep


class Contest:
    """What the hypotheses share. `parts` are the rows of the three splits, and `said` is the model's answer to each."""

    def __init__(
        self, task: MarginTask, parts: list[list[int]], said: list[str], rivals: Sequence[Predictions], seed: int
    ) -> None:
        self.model, self.cases, self.said = task.model, task.cases, said
        self.held_out = parts[2]
        self.sets = set_numbers(task.cases)
        self.rng = np.random.default_rng(seed)
        self.rows = [
            sorted(self.rng.permutation(rows)[:most].tolist()) for rows, most in zip(parts, MAX_CASES, strict=True)
        ]
        self.rivals = {predictions.name: predictions for predictions in rivals}
        self.pairs = {predictions.name: self._draw(predictions, rivals) for predictions in rivals}
        for name, pairs in self.pairs.items():
            _check_enough(name, pairs)

        every_pair = [pair for pairs in self.pairs.values() for part in pairs for pair in part]
        self.recording = Recording(task, [row for rows in self.rows for row in rows], every_pair)
        self.sweep = Sweep(self.recording, self.rows[0])
        self.origin = origin_of(self.model)
        self.fits: dict[str, _Fit] = {}

    def test(self, name: str) -> HypothesisTest:
        """The controls are run only if it could otherwise win."""
        predictions, pairs = self.rivals[name], self.pairs[name]
        fit = self.fits[name] = self._fit(pairs, self.recording.places)
        swaps = Swaps(self.recording, pairs.held_out, fit.place)
        success = swaps.margins(fit.basis, "Held-out swaps") > 0
        bases = [pair.base for pair in pairs.held_out]
        interchange = bootstrap_rate(success, self._sets_of(bases), self.rng)
        with_errors = [self._errs(pair.base) or self._errs(pair.source) for pair in pairs.held_out]

        hits = np.array([predictions.answer(row, row) == self.said[row] for row in self.held_out])
        above_chance = bootstrap_change(hits - self._chance(predictions), self._sets_of(self.held_out), self.rng)
        test = HypothesisTest(
            name=name,
            agreement=float(hits.mean()),
            agreement_on_errors=_mean_where(hits, [self._errs(row) for row in self.held_out]),
            beats_chance=above_chance.low > 0,
            interchange=interchange.value,
            interval=(interchange.low, interchange.high),
            interchange_on_errors=_mean_where(success, with_errors),
            pairs=pairs.held_out,
            subspace=self._subspace(predictions, fit),
            estimates=fit.estimates,
            place=fit.place,
            points=self._points(predictions, fit),
        )
        if not test.is_plausible:
            return test
        return replace(test, controls=self._run_controls(predictions, fit, swaps))

    def find_units(self, name: str) -> tuple[Group, Group]:
        """The writers and the readers, on pairs whose answer should change."""
        fit, pairs = self.fits[name], self.pairs[name]
        ranking, test = (
            Swaps(self.recording, [pair for pair in part if pair.changes][:_UNIT_PAIRS], fit.place)
            for part in (pairs.validation, pairs.held_out)
        )
        return find_writers(ranking, test, fit.basis, self.rng), find_readers(ranking, test, fit.basis, self.rng)

    def mediate(self, name: str, repair: Repair) -> Mediation:
        """With the subspace held at its mean, a repair can neither write the variable nor change how it is read."""
        fit = self.fits[name]
        alone = [Pair(row, row, self.cases[row].rights[0], changes=False) for row in self.rows[2]]
        mean = self.recording.at(fit.place, self.rows[0]).mean(0)
        nothing = fit.basis[:, :0]
        bases = (nothing, fit.basis, self._random_basis(fit.basis))

        def measure(label: str) -> np.ndarray:
            swaps = Swaps(self.recording, alone, fit.place)
            swaps.resume = lambda batch: None  # the repair may lie below the subspace
            swaps.sources = mean.expand_as(swaps.sources)
            return np.stack([swaps.margins(basis, label) for basis in bases])

        unedited = measure("Holding the subspace")
        with repair.applied(self.model):
            free, held, held_at_random = measure("Holding it under the repair") - unedited
        size = float(free @ free)
        if not size:
            return Mediation(0.0, 0.0)
        return Mediation(share=1 - float(held @ free) / size, control=1 - float(held_at_random @ free) / size)

    def _draw(self, predictions: Predictions, rivals: Sequence[Predictions]) -> _Pairs:
        parts = zip(self.rows, N_PAIRS, strict=True)
        return _Pairs(*(draw_pairs(predictions, rivals, self.said, rows, count, self.rng) for rows, count in parts))

    def _fit(self, pairs: _Pairs, places: Sequence[Place]) -> _Fit:
        """It never sees the held-out pairs. Of places that do about equally well, it takes the earliest, since a late
        one may hold only the answer.
        """
        proposals = self.sweep.propose(pairs.search, pairs.validation, places)
        if not proposals:
            raise WorkbenchError("The model's states are the same in all the search cases. Give prompts that differ.")

        tried = shortlist(proposals)
        validations, margins = [], []
        for place, directions, _ in tried:
            validation = Swaps(self.recording, pairs.validation, place)
            validations.append(validation)
            margins.append(validation.margins(self.sweep.components[place] @ directions, "Validating"))
        accuracies = np.mean(np.array(margins) > 0, axis=1)
        chosen = int(np.argmax(accuracies >= accuracies.max() - _AS_GOOD))
        place, directions, _ = tried[chosen]
        search = Swaps(self.recording, pairs.search, place)
        basis = search.train(self.sweep.components[place], directions, validations[chosen], margins[chosen])
        return _Fit(place, basis, self.sweep.as_map(proposals))

    def _run_controls(self, predictions: Predictions, fit: _Fit, swaps: Swaps) -> dict[str, float]:
        bases = {
            RANDOM: self._random_basis(fit.basis),
            "principal components": self.sweep.components[fit.place][:, : fit.basis.shape[1]],
            "whole vector": None,
        }
        controls = {name: float((swaps.margins(basis, "Controls") > 0).mean()) for name, basis in bases.items()}
        pairs = self._draw(self._arbitrary(predictions, fit.place), [])
        if all(pairs):
            basis = self._fit(pairs, [fit.place]).basis
            margins = Swaps(self.recording, pairs.held_out, fit.place).margins(basis, "Controls")
            controls[ARBITRARY] = float((margins > 0).mean())
        return controls

    def _arbitrary(self, predictions: Predictions, place: Place) -> Predictions:
        """The same values, dealt out along a random direction. So they can be read from the state, but mean nothing."""
        rows = np.array(list(self.recording.states))
        codes = predictions.codes[rows]
        coordinates = (self.recording.at(place, rows.tolist()) @ self.sweep.components[place]).numpy()
        coordinates /= coordinates.std(0)
        for code in np.unique(codes):  # or the direction could be that of the real variable
            coordinates[codes == code] -= coordinates[codes == code].mean(0)
        along = coordinates @ self.rng.normal(size=coordinates.shape[1])
        tie_breaks = self.rng.random(len(rows))
        variables = list(predictions.variables)
        for taker, giver in zip(rows[np.lexsort((tie_breaks, along))], rows[codes.argsort()], strict=True):
            variables[taker] = predictions.variables[giver]
        return Predictions(ARBITRARY, self.cases, variables, predictions.rule)

    def _random_basis(self, like: Tensor) -> Tensor:
        return torch.tensor(np.linalg.qr(self.rng.normal(size=like.shape)).Q, dtype=torch.float32)

    def _chance(self, predictions: Predictions) -> np.ndarray:
        """For each held-out case, how often the variable of any other case would predict its answer."""
        sources = self.rows[2]
        hits = [[predictions.answer(row, source) == self.said[row] for source in sources] for row in self.held_out]
        return np.asarray(np.mean(hits, axis=1))

    def _subspace(self, predictions: Predictions, fit: _Fit) -> Subspace:
        rows_by_value: dict[str, list[int]] = {}
        for row in self.rows[0]:
            rows_by_value.setdefault(str(predictions.variables[row]), []).append(row)
        recording, place = self.recording, fit.place
        return Subspace(
            variable=predictions.name,
            site=recording.sites[place.layer],
            where=recording.slot_names[place.slot],
            position=recording.from_end(place),
            basis=fit.basis,
            centres={
                value: (recording.at(place, rows).mean(0) @ fit.basis).tolist() for value, rows in rows_by_value.items()
            },
            origin=self.origin,
        )

    def _points(self, predictions: Predictions, fit: _Fit) -> list[Point]:
        points = []
        for row, coordinates in zip(self.rows[2], self.recording.at(fit.place, self.rows[2]) @ fit.basis, strict=True):
            prompt, value = prompt_text(self.cases[row].prompt), str(predictions.variables[row])
            points.append(Point(prompt, value, self.said[row], self._errs(row), coordinates.tolist()))
        return points

    def _errs(self, row: int) -> bool:
        return self.said[row] != self.cases[row].rights[0]

    def _sets_of(self, rows: list[int]) -> np.ndarray:
        return np.unique(self.sets[rows], return_inverse=True)[1]


def _mean_where(values: np.ndarray, chosen: list[bool]) -> float | None:
    return float(values[chosen].mean()) if any(chosen) else None


def _check_enough(name: str, pairs: _Pairs) -> None:
    for part, drawn in pairs._asdict().items():
        if len(drawn) < MIN_PAIRS:
            raise WorkbenchError(
                f"{name!r} has only {len(drawn)} usable pairs among the {part.replace('_', '-')} cases, and needs "
                f"{MIN_PAIRS}: half in which a swap should change the model's answer, and half in which it should not. "
                "Add unrelated cases, with several for each value of its variable."
            )
