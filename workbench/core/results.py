"""What every result offers."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd


class Result:
    """A frozen dataclass with a readable `repr`, a table, and a form that `json.dumps` takes."""

    def to_frame(self) -> pd.DataFrame:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        return plain_fields(self)


def plain_fields(result: Any) -> dict[str, Any]:
    return {field.name: plain(getattr(result, field.name)) for field in fields(result) if field.compare}


def plain(value: Any) -> Any:
    """Nested lists, dicts and scalars. JSON has no NaN or infinity, so those become None."""
    if isinstance(value, Result):
        return value.to_dict()
    if is_dataclass(value):
        return plain_fields(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.kind in "biuf" and np.isfinite(value).all() else plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def table(frame: pd.DataFrame) -> str:
    """A frame as indented text, for a `repr`."""
    return "\n".join("  " + line for line in frame.to_string(index=False).splitlines())
