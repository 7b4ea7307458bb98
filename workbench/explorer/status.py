"""The line that shows progress, warnings and errors. Jupyter would send a callback's to a log that nobody has open."""

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr

import ipywidgets as widgets

from workbench import WorkbenchError
from workbench.explorer import panels


class StatusLine(widgets.HTML):
    """What the explorer is doing, or how its last action ended."""

    def say(self, text: str) -> None:
        self.value = panels.note(text)

    def report_on(self, action: Callable[[], None]) -> None:
        """Runs an action. Whatever goes wrong is shown here, and not raised."""
        self.say("Working…")
        try:
            with redirect_stderr(_LastLine(self.say)), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                action()
        except WorkbenchError as error:
            self.value = panels.error(str(error))
        except KeyboardInterrupt:
            self.value = panels.error("Interrupted. Click again to carry on.")
        except Exception as error:
            self.value = panels.error(f"{type(error).__name__}: {error}")
        else:
            messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
            self.value = panels.note("Ready.") + "".join(panels.error(message) for message in dict.fromkeys(messages))


class _LastLine(io.StringIO):
    """A stream that passes on the latest line of a progress bar."""

    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def write(self, text: str) -> int:
        lines = text.strip().splitlines()
        if lines:
            self._show(lines[-1])
        return len(text)
