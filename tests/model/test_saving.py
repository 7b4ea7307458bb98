import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny

import workbench as wb
from workbench.model.weights import fingerprint

FIXTURES = Path(__file__).parents[1] / "fixtures"


@contextmanager
def disk_that_fills(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_disk_that_fills_leaves_nothing_half_written(llama, tmp_path):
    before = fingerprint(llama)
    for work in (
        lambda: llama.save(tmp_path / "out"),
        lambda: wb.prune(llama, mlp=0.5, calibration=tiny.TEXT),
        lambda: wb.distill(llama, llama, tiny.TEXT, tokens=64, checkpoint=tmp_path),
    ):
        with pytest.raises(wb.WorkbenchError, match="space"), disk_that_fills(20_000):
            work()
        assert not list(tmp_path.iterdir()) and fingerprint(llama) == before


def test_a_full_disk_is_noticed_before_writing(llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(wb.WorkbenchError, match="MB free"):
        llama.save(tmp_path / "out")


def test_no_folder_is_overwritten(llama, tmp_path):
    loaded = wb.load(llama.save(tmp_path / "model"))
    with pytest.raises(wb.WorkbenchError, match="already exists"):
        llama.save(tmp_path / "model")
    with pytest.raises(wb.WorkbenchError, match="source model"):
        loaded.save(tmp_path / "model")
    assert fingerprint(wb.load(tmp_path / "model")) == fingerprint(llama)


def test_a_history_of_version_1_opens_and_others_are_explained(llama, tmp_path):
    folder, stored = llama.save(tmp_path / "model"), (FIXTURES / "history-v1.json").read_text()
    (folder / "workbench.json").write_text(stored)
    assert [step["step"] for step in wb.load(folder).history] == ["pruned", "sparsified", "distilled"]
    for text, message in [
        (stored.replace('"version": 1', '"version": 2'), "Upgrade"),
        ("[]", "damaged"),
        ("{", "JSON"),
    ]:
        (folder / "workbench.json").write_text(text)
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.load(folder)
