"""Replacing an attribute for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of one object, then put back what was there, which may be accelerate's own replacement."""
    previous = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if previous is None:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = previous
