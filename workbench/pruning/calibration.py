"""The text on which pruning measures a model."""

from collections.abc import Iterator

from workbench.core.bulk import bulk, take
from workbench.core.model import Model
from workbench.core.tokens import Tokens
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.text import Text

TOKENS, WINDOW = 16384, 512


def token_limit(given: int | None, width: int) -> int:
    """By default, enough for least squares on a map with this many inputs."""
    return max(TOKENS, 8 * width) if given is None else check_count("calibration_tokens", given, 2)


def calibration_windows(model: Model, text: Text | None, seed: int) -> Iterator[Tokens]:
    return bulk(model, text, window=WINDOW, seed=seed)


def drawn(windows: Iterator[Tokens], tokens: int) -> list[Tokens]:
    if not (kept := take(windows, tokens)):
        raise WorkbenchError("Too little calibration text. Give more, or leave it out and the model writes its own.")
    return kept


def described(tokens: int, own_text: bool) -> str:
    origin = "that the model sampled" if own_text else "of the given text"
    return f"Calibrated on {tokens:,} tokens {origin}." if tokens else "No text was needed."
