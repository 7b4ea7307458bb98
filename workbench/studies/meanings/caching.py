"""The cache of atlases, finished and unfinished. What cannot be read is made again, and nothing here stops the work."""

import os
import shutil
from typing import NamedTuple

from workbench import WorkbenchError
from workbench.studies.meanings.atlas import Atlas
from workbench.studies.meanings.statistics import Statistics
from workbench.toolkit import Checkpoint, Format, Header, cache_folder, say

_UNFINISHED = Format("workbench.indexing", 1, Header, "an unfinished atlas", "Delete it.")


class Tally(NamedTuple):
    """An unfinished atlas: the statistics of some windows."""

    statistics: Statistics
    windows: int
    tokens: int


class AtlasCache:
    """One atlas's place in the cache. `key` is a hash of everything that decides that atlas."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._folder = cache_folder() / "atlases" / key
        self._unfinished_folder = self._folder.with_suffix(".unfinished")

    def read(self) -> Atlas | None:
        """The finished atlas, if there is one. A damaged one is deleted, to make room."""
        if not os.path.isdir(self._folder):  # noqa: PTH112 (Path.is_dir raises in a folder that may not be read)
            return None
        try:
            return Atlas.load(self._folder)
        except WorkbenchError as error:
            # A folder arrives whole, so it is not still being written. But the system may refuse to read a good one.
            cause = error.__cause__
            was_refused = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
            if not was_refused:
                shutil.rmtree(self._folder, ignore_errors=True)
            return None

    def write(self, atlas: Atlas) -> None:
        """Keeps a finished atlas in place of the unfinished one. Another process may get there first."""
        try:
            atlas.save(self._folder)
        except WorkbenchError as error:
            if self.read() is None:
                say(f"The atlas is not cached. {error}")
                return
        shutil.rmtree(self._unfinished_folder, ignore_errors=True)

    def read_unfinished(self) -> Tally | None:
        """What an interrupted call left, if anything."""
        try:
            saved = self._checkpoint(size=0).read()
        except (WorkbenchError, OSError):
            return None
        if saved is None:
            return None
        (done,) = saved.curve
        return Tally(Statistics(**saved.state["statistics"]), done["windows"], done["tokens"])

    def write_unfinished(self, tally: Tally) -> None:
        """Keeps what has been counted so far."""
        if tally.windows == 0:
            return
        done = {"windows": tally.windows, "tokens": tally.tokens}
        size = sum(tensor.nbytes for tensor in tally.statistics)
        try:
            self._checkpoint(size).write([done], {"statistics": tally.statistics._asdict()})
        except (WorkbenchError, OSError) as error:
            say(f"The atlas is not cached. {error}")

    def _checkpoint(self, size: int) -> Checkpoint:
        return Checkpoint(_UNFINISHED, self._unfinished_folder, {"atlas": self._key}, size)
