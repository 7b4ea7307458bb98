import os
from pathlib import Path

import pytest

import workbench as wb
from workbench.support.storage import atomic_write


def test_an_empty_folder_is_filled_where_a_rename_cannot_replace_one(tmp_path, monkeypatch):
    def as_on_windows(source, target):
        if Path(target).is_dir():
            raise PermissionError(13, "Access is denied")
        os.rename(source, target)  # noqa: PTH104

    monkeypatch.setattr(Path, "replace", as_on_windows)
    with atomic_write(tmp_path, folder=True) as draft:
        draft.mkdir()
        (draft / "kept").touch()
    assert (tmp_path / "kept").exists()


def test_a_folder_without_access_is_an_error_for_output_and_no_obstacle_for_the_cache(llama, tmp_path, monkeypatch):
    locked, stat = tmp_path / "locked", os.stat

    def guarded(path, **options):
        if str(path).startswith(f"{locked}{os.sep}"):
            raise PermissionError(13, "Permission denied")
        return stat(path, **options)

    locked.mkdir()
    monkeypatch.setattr(os, "stat", guarded)
    monkeypatch.setenv("WORKBENCH_CACHE", str(locked))
    for save in (llama.save, wb.Repair.of(llama, []).save):
        with pytest.raises(wb.WorkbenchError, match=r"Cannot write .*Permission denied"):
            save(locked / "out")
    assert len(wb.atlas(llama, "Some words to index")) == 3 * 48
    assert wb.prune(llama, mlp=0.5, calibration_tokens=100).report.own_text
    assert not list(locked.iterdir())
