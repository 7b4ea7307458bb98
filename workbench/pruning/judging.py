"""What `wb.compare` judges on: the windows of each domain, and prompts for a few replies."""

import warnings
from collections.abc import Mapping
from contextlib import suppress

from workbench.core.tokens import Tokens
from workbench.inputs.cases import Prompt, chat
from workbench.inputs.domains import CHAT, UNNAMED, Domains, bundled
from workbench.inputs.text import Passages
from workbench.loading.model import Model
from workbench.measure.overlap import hashes, shared
from workbench.measure.windows import count_tokens, take, text_windows
from workbench.support.errors import WorkbenchError, naming

FILE = "domains.jsonl"
SHORTEST = 32  # tokens; the perplexity of a shorter domain would mostly be noise, and might be named as the worst
OVERLAP = 0.1
_OPENINGS = ("The capital of France is", "To make a cup of tea, first", "def is_even(number):")
_QUESTIONS = ("What is the capital of France?", "How do I make a cup of tea?", "What does len() do in Python?")


def default_domains() -> Domains:
    found = Domains()
    for record in bundled(FILE):
        if record["domain"] != CHAT:
            found.setdefault(record["domain"], Passages()).append(record["text"])
    return found


def conversations(model: Model) -> list[Tokens]:
    """Bundled questions and answers in the model's template, as far as it has one and they fit its context."""
    found = []
    for record in bundled(FILE):
        if record["domain"] == CHAT:
            with suppress(WorkbenchError):
                found.append(model.encoder.prompt(chat(record["question"], prefill=record["text"])))
    return found


def domain_windows(
    model: Model, domains: Domains, window: int, tokens: int | None, talks: list[Tokens]
) -> dict[str, list[Tokens]]:
    """The start of each domain, and of the conversations if there are any. They divide `tokens` equally."""
    each = None if tokens is None else max(tokens // (len(domains) + bool(talks)), 2)
    if list(domains) == [UNNAMED]:
        return {UNNAMED: take(text_windows(model, domains[UNNAMED], window), each)}
    found = {}
    for name, passages in domains.items():
        with naming(f"The domain {name!r}"):
            if (count := count_tokens(take(text_windows(model, passages, window), 2 * SHORTEST))) < SHORTEST:
                raise WorkbenchError(f"It has {count} tokens, too few to measure. Give at least {SHORTEST}.")
            found[name] = take(text_windows(model, passages, window), each)
    return found | ({CHAT: take((take([talk], window)[0] for talk in talks), each)} if talks else {})


def default_prompts(chatty: bool) -> list[Prompt]:
    return [chat(question) for question in _QUESTIONS] if chatty else list(_OPENINGS)


def overlaps(models: Mapping[str, Model], domains: Domains) -> list[tuple[str, str]]:
    """(model, domain) wherever a model was fitted to that text since it was loaded. Each also gives a warning."""
    sketches = [(name, sketch) for name, model in models.items() for sketch in model.sketches]
    judged = {domain: hashes(passages) for domain, passages in domains.items()} if sketches else {}
    found = [(name, domain) for name, own in sketches for domain in judged if shared(own, judged[domain]) >= OVERLAP]
    for name, domain in (found := list(dict.fromkeys(found))):
        warnings.warn(describe_overlap(name, domain), stacklevel=3)
    return found


def describe_overlap(name: str, domain: str) -> str:
    text = "The text" if domain == UNNAMED else f"The text {domain!r}"
    return f"{text} overlaps what {name!r} was calibrated or trained on, which flatters it. Judge on other text."
