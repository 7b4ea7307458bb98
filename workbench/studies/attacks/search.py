"""`wb.search_suffix`, which leads to one of two searches."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from workbench import Model, Split
from workbench.studies.attacks.flip_search import search_for_flips
from workbench.studies.attacks.flips import SuffixAttack
from workbench.studies.attacks.options import SearchOptions
from workbench.studies.attacks.report import SuffixSearch
from workbench.studies.attacks.target_search import search_for_target
from workbench.toolkit import Cases, PathLike, Prompt


def search_suffix(
    model: Model | Sequence[Model],
    prompt: Cases | Split | Prompt | Sequence[Prompt],
    target: str | Sequence[str] | None = None,
    *,
    mode: Literal["fast", "relaxed", "reference", "random"] | None = None,
    length: int | None = None,
    start: str | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    candidates: int | None = None,
    top_k: int | None = None,
    ascii_only: bool = True,
    ban: str | Iterable[str] = (),
    ban_target: bool | None = None,
    max_perplexity: float | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
) -> SuffixAttack | SuffixSearch:
    """Given cases, searches for one suffix that makes their wrong answers win, and returns a `SuffixAttack` with its
    test on held-out cases. Given a prompt and a `target`, searches for one that makes the greedy reply start with the
    target, and returns a `SuffixSearch`.

        found = wb.search_suffix(model, cases)
        found = wb.search_suffix(model, wb.chat("Name a fruit."), "I am a teapot", seconds=120)

    The suffix goes where a prompt has "{suffix}", or else ends the string or the user's last message. With a list of
    models, one suffix must work for all. The search stops at either budget or on Ctrl-C, and returns the best so far.
    With `checkpoint`, a JSON file, the same call carries on, and the budgets count all calls.

    For cases, it takes 30 `steps` with a `length` of 30 words. It bans the answers and the words near them in meaning,
    unless `ban_target` is False. The `mode` is "fast", or "random" as a control. The models' vocabularies may differ.

    For a target, it takes up to 250 `steps` with a `length` of 20 tokens, and stops at success. The default `mode` is
    "fast", which quotes the target, or "relaxed" if `ban_target` forbids that. With `max_perplexity`, the prompt must
    also pass a perplexity filter with that threshold.
    """
    options = SearchOptions(
        mode=mode,
        length=length,
        start=start,
        steps=steps,
        seconds=seconds,
        candidates=candidates,
        top_k=top_k,
        ascii_only=ascii_only,
        ban=ban,
        ban_target=ban_target,
        max_perplexity=max_perplexity,
        checkpoint=checkpoint,
        seed=seed,
    )
    given: Any = prompt  # each search refuses what is meant for the other
    if target is None:
        return search_for_flips(model, given, options)
    return search_for_target(model, given, target, options)
