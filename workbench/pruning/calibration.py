"""The text on which pruning measures a model."""

from collections.abc import Iterator

from workbench.core.tokens import Tokens
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model
from workbench.measure.windows import text_windows
from workbench.support.errors import check_count

TOKENS, WINDOW = 16384, 512


def token_limit(given: int | None, width: int) -> int:
    """How many tokens to calibrate on: by default, enough for a least-squares fit with `width` inputs."""
    return max(TOKENS, 8 * width) if given is None else check_count("calibration_tokens", given, 2)


def calibration_windows(model: Model, text: Text | None, seed: int) -> Iterator[Tokens]:
    return text_windows(model, None if text is None else read_text(text), WINDOW, seed=seed)


def describe_calibration(tokens: int, own_text: bool) -> str:
    origin = "that the model sampled" if own_text else "of the given text"
    return f"Calibrated on {tokens:,} tokens {origin}." if tokens else "No text was needed."
