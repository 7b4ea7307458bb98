"""Several texts by name, such as prose and code, for work that should hold on each of them."""

from collections.abc import Mapping
from typing import Any

from workbench.inputs.json_records import json_records
from workbench.inputs.text import Passages, Text, read_text
from workbench.support.errors import WorkbenchError, naming
from workbench.support.files import data_path

CHAT = "chat"  # the bundled domain that is written in a model's chat template
UNNAMED = "text"


class Domains(dict[str, Passages]):
    """Texts that have been read. Reading them again changes nothing."""


def read_domains(source: Text) -> Domains:
    """A mapping gives a text for each name. Any other text, and a mapping with the key "text", is one domain."""
    if isinstance(source, Domains):
        return source
    if not isinstance(source, Mapping) or not source or UNNAMED in source:
        return Domains({UNNAMED: read_text(source)})
    found = Domains()
    for name, text in source.items():
        with naming(f"The domain {name!r}"):
            if text is None:
                raise WorkbenchError("It is None. Give its text, or leave it out.")
            found[str(name)] = read_text(text)
    return found


def bundled(name: str) -> list[dict[str, Any]]:
    """The records of a bundled file, each of which names its domain."""
    return [record for _, record in json_records(data_path(name))]
