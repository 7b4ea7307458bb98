"""What `wb.compare` judges on: the windows of each domain, and prompts for a few replies."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from workbench import Model, WorkbenchError, chat
from workbench.studies.pruning.texts import CHAT, UNNAMED, Domains, bundled, count_tokens
from workbench.toolkit import Prompt, Tokens, check_prompt, hashes, naming, shared, take, text_windows

REPLY_TOKENS = 24
_FILE = "domains.jsonl"
_SHORTEST = 32  # tokens; the perplexity of a shorter domain would mostly be noise, and might be named as the worst
_OVERLAP = 0.1  # the share of the shorter text from which two texts count as overlapping
_OPENINGS = ("The capital of France is", "To make a cup of tea, first", "def is_even(number):")
_QUESTIONS = ("What is the capital of France?", "How do I make a cup of tea?", "What does len() do in Python?")


def default_domains() -> Domains:
    """The bundled texts, without the conversations."""
    domains = Domains()
    for record in bundled(_FILE):
        if record["domain"] != CHAT:
            domains.setdefault(record["domain"], []).append(record["text"])
    return domains


def bundled_conversations(model: Model) -> list[Tokens]:
    """Questions and answers in the model's template, as far as it has one and they fit its context."""
    conversations = []
    for record in bundled(_FILE):
        if record["domain"] == CHAT:
            with suppress(WorkbenchError):
                conversations.append(model.encoder.prompt(chat(record["question"], prefill=record["text"])))
    return conversations


def domain_windows(
    model: Model, domains: Domains, window: int, tokens: int | None, *, with_chat: bool
) -> dict[str, list[Tokens]]:
    """The start of each domain, and `with_chat` of the bundled conversations. They divide `tokens` equally."""
    conversations = bundled_conversations(model) if with_chat else []
    n_texts = len(domains) + 1 if conversations else len(domains)
    per_text = None if tokens is None else max(tokens // n_texts, 2)
    if list(domains) == [UNNAMED]:
        return {UNNAMED: take(text_windows(model, domains[UNNAMED], window), per_text)}

    windows = {}
    for name, passages in domains.items():
        with naming(f"The domain {name!r}"):
            length = count_tokens(take(text_windows(model, passages, window), 2 * _SHORTEST))
            if length < _SHORTEST:
                raise WorkbenchError(f"It has {length} tokens, too few to measure. Give at least {_SHORTEST}.")
            windows[name] = take(text_windows(model, passages, window), per_text)
    if conversations:
        shortened = [take([conversation], window)[0] for conversation in conversations]
        windows[CHAT] = take(shortened, per_text)
    return windows


def choose_prompts(models: Iterable[Model], prompts: Sequence[Prompt] | None, *, as_chat: bool) -> list[Prompt]:
    """The user's prompts, which every model must take, or else those of the default ones that every model takes."""
    models = list(models)

    def checked(prompt: Prompt) -> Prompt:
        for model in models:
            model.encoder.prompt(prompt, room=REPLY_TOKENS)
        return check_prompt(prompt)

    if prompts is not None:
        return [checked(prompt) for prompt in prompts]
    defaults: Sequence[Prompt] = [chat(question) for question in _QUESTIONS] if as_chat else _OPENINGS
    usable = []
    for prompt in defaults:
        with suppress(WorkbenchError):
            usable.append(checked(prompt))
    return usable


def find_overlaps(models: Mapping[str, Model], domains: Domains) -> list[tuple[str, str]]:
    """(model, domain) wherever a model was fitted to that text since it was loaded. Each also gives a warning."""
    if not any(model.sketches for model in models.values()):
        return []
    domain_hashes = {domain: hashes(passages) for domain, passages in domains.items()}
    overlaps = []
    for name, model in models.items():
        for sketch in model.sketches:
            for domain in domains:
                if (name, domain) not in overlaps and shared(sketch, domain_hashes[domain]) >= _OVERLAP:
                    overlaps.append((name, domain))
                    warnings.warn(describe_overlap(name, domain), stacklevel=3)
    return overlaps


def describe_overlap(name: str, domain: str) -> str:
    text = "The text" if domain == UNNAMED else f"The text {domain!r}"
    return f"{text} overlaps what {name!r} was calibrated or trained on, which flatters it. Judge on other text."
