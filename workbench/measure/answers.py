"""A case's answers as a tree of tokens, and its margin on that tree.

After "I flew to", the answers "New York", "New Orleans" and "Boston" share nothing, so the first fork is at the
prompt's last token. Its steps are " New" and " Boston". A second fork, after " New", has the steps " York" and
" Orleans". The model reads the prompt and the branch " New", and the logits at the two forks decide among the answers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special
from torch import Tensor

from workbench.cases.case import Case, Prompt
from workbench.model.tokens import Encoder
from workbench.running.packing import Tokens, shared_length
from workbench.support.errors import WorkbenchError

END = -1  # the step of an answer that stops where another goes on
Rest = tuple[int, ...]  # an answer's tokens after those that all the answers share
Route = tuple[tuple[int, int], ...]  # (fork, step), by their places, for each fork that an answer passes through


class Fork(NamedTuple):
    """A token whose logits are read."""

    prefix: Rest  # the tokens between the shared ones and this fork
    branch: int  # a branch of the sequence that passes through it
    steps: tuple[int, ...]  # the next tokens of the answers that pass through it, sorted
    wrong: tuple[int, ...]  # the places in `steps` that a wrong answer takes
    decides: bool  # whether a right and a wrong answer part here


class Shares(NamedTuple):
    """Probabilities, given that the model gives one of a case's answers."""

    log_by_answer: np.ndarray  # right ones first
    right: float  # of the right answers together
    best_wrong: float


@dataclass(frozen=True)
class TokenizedCase:
    shared: Tokens  # its branches reach every fork
    correct: list[Rest]
    wrong: list[Rest]
    forks: list[Fork]  # the first is at the last shared token
    whole: bool = False  # whether whole answers are compared, and not only the tokens at which they part

    def route(self, answer: Rest) -> Route:
        route = []
        for place, fork in enumerate(self.forks):
            step = _step_after(answer, len(fork.prefix))
            if answer[: len(fork.prefix)] == fork.prefix and step in fork.steps:
                route.append((place, fork.steps.index(step)))
        return tuple(route)

    def margin(self, logits: Tensor) -> Tensor:
        """The best right answer against the best wrong one, from the [fork, step] logits.

        Two answers are compared at the token where they part. Each right answer has the smallest of its leads over the
        wrong ones, and the margin is the largest of those.
        """
        if self.whole:
            margin = self._best_log_prob(self.correct, logits)
            if self.wrong:
                margin = margin - self._best_log_prob(self.wrong, logits)
            return margin.float()
        values = logits.tolist()
        rivals = []  # at each fork, the two likeliest wrong steps: a right answer may itself take one of them
        for fork, fork_values in zip(self.forks, values, strict=True):
            rivals.append(sorted(fork.wrong, key=fork_values.__getitem__, reverse=True)[:2])
        smallest_leads = []
        for answer in self.correct:
            leads = []
            for place, step in self.route(answer):
                for rival in rivals[place]:
                    if rival != step:
                        leads.append((values[place][step] - values[place][rival], place, step, rival))
            smallest_leads.append(min(leads))
        _, place, step, rival = max(smallest_leads)
        return logits[place, step] - logits[place, rival]

    def _best_log_prob(self, answers: list[Rest], log_probs: Tensor) -> Tensor:
        values = log_probs.tolist()
        best = max(map(self.route, answers), key=lambda route: _sum_along(route, values))
        return log_probs[[place for place, _ in best], [step for _, step in best]].double().sum()

    def shares(self, logits: Tensor) -> Shares:
        """Answers of one side that start alike are not told apart, so each has the probability of all of them."""
        log_probs = logits.tolist()
        if not self.whole:
            for place, fork in enumerate(self.forks):
                log_probs[place] = logits[place, : len(fork.steps)].log_softmax(0).tolist()
        right = [self.route(answer) for answer in self.correct]
        wrong = [self.route(answer) for answer in self.wrong]
        routes = list(dict.fromkeys(right + wrong))
        log_shares = special.log_softmax([_sum_along(route, log_probs) for route in routes])
        by_route = dict(zip(routes, log_shares, strict=True))
        return Shares(
            log_by_answer=np.array([by_route[route] for route in right + wrong]),
            right=sum(np.exp(by_route[route]) for route in set(right)),
            best_wrong=np.exp(max(by_route[route] for route in wrong)),
        )


def tokenize_case(encoder: Encoder, case: Case, prompt: Prompt | None = None, *, whole: bool = False) -> TokenizedCase:
    """`prompt` takes the place of the case's own. A case with no wrong answer has forks only if it is `whole`."""
    prompt_ids, joined = encoder.with_answers(case, case.prompt if prompt is None else prompt)
    right_ids, wrong_ids = joined[: len(case.rights)], joined[len(case.rights) :]
    for answer, ids in zip(case.wrongs, wrong_ids, strict=True):
        if ids in right_ids:
            twin = case.rights[right_ids.index(ids)]
            raise WorkbenchError(f"The answers {twin!r} and {answer!r} have identical tokens. Change one.")
    compared = joined if case.wrongs else [prompt_ids, *joined]
    n_shared = shared_length(min(compared), max(compared))
    if not n_shared:
        raise WorkbenchError("The prompt merges into the answers' first token. Give a longer prompt.")
    shared_ids = joined[0][:n_shared]
    correct = list(dict.fromkeys(ids[n_shared:] for ids in right_ids))
    wrong = list(dict.fromkeys(ids[n_shared:] for ids in wrong_ids))

    whole = whole or case.is_sentences
    forks = _find_forks(correct, wrong, whole, may_stop=not case.is_sentences) if wrong or whole else []
    branches = _longest([fork.prefix for fork in forks])
    encoder.check_fits(n_shared, max(map(len, branches), default=0))
    for place, fork in enumerate(forks):
        through = [index for index, branch in enumerate(branches) if branch[: len(fork.prefix)] == fork.prefix]
        forks[place] = fork._replace(branch=min(through, default=0))
    prompt_length = max(shared_length(prompt_ids, shared_ids), 1)
    return TokenizedCase(Tokens(shared_ids, prompt_length, branches=branches), correct, wrong, forks, whole)


def _find_forks(correct: list[Rest], wrong: list[Rest], whole: bool, may_stop: bool) -> list[Fork]:
    """There is one wherever a right and a wrong answer part, or for whole answers at every token."""
    right_steps, wrong_steps = _steps_by_prefix(correct, may_stop), _steps_by_prefix(wrong, may_stop)
    forks = []
    for prefix in sorted(right_steps | wrong_steps):
        rights, wrongs = right_steps.get(prefix, set()), wrong_steps.get(prefix, set())
        decides = bool(rights and wrongs) and len(rights | wrongs) > 1
        steps = sorted(rights | wrongs)
        if not decides:
            steps = [step for step in steps if whole and step != END]
        if steps:
            wrong_places = tuple(place for place, step in enumerate(steps) if step in wrongs)
            forks.append(Fork(prefix, 0, tuple(steps), wrong_places, decides))
    return forks


def _steps_by_prefix(answers: list[Rest], may_stop: bool) -> dict[Rest, set[int]]:
    steps: dict[Rest, set[int]] = {}
    for answer in answers:
        for length in range(len(answer) + 1 if may_stop else len(answer)):
            steps.setdefault(answer[:length], set()).add(_step_after(answer, length))
    return steps


def _step_after(answer: Rest, length: int) -> int:
    return answer[length] if len(answer) > length else END


def _longest(prefixes: list[Rest]) -> tuple[Rest, ...]:
    """Those that are not the start of another."""
    starts = {prefix[:length] for prefix in prefixes for length in range(len(prefix))}
    return tuple(sorted(prefix for prefix in prefixes if prefix and prefix not in starts))


def _sum_along(route: Route, values: list[list[float]]) -> float:
    return sum(values[place][step] for place, step in route)
