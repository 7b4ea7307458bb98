"""Two real processes on loopback, against one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import worker_jobs as jobs
from click.testing import CliRunner

import workbench as wb
from workbench.cli import main

LOCAL = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
LOCAL |= {"TQDM_DISABLE": ""}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*args, cwd=None):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", *args]
    return subprocess.check_output(command, env=os.environ | LOCAL, cwd=cwd, text=True, timeout=600)


def by_hand(*args):
    """With no launcher to stop the other worker when one dies. Returns each one's status and errors."""
    shared = os.environ | LOCAL | {"WORLD_SIZE": "2", "MASTER_PORT": free_port()}
    command, options = [sys.executable, jobs.__file__, *args], {"stderr": subprocess.PIPE, "text": True}
    pair = [subprocess.Popen(command, env=shared | {"RANK": n, "LOCAL_RANK": n}, **options) for n in "01"]
    try:
        return [(each.communicate(timeout=300)[1], each.returncode) for each in pair]
    finally:
        for each in pair:
            each.kill()


def test_two_workers_each_do_a_part_and_get_the_result_of_one(tmp_path, subtests):
    printed = torchrun(jobs.__file__, "studies", tmp_path)
    assert printed.count("different models, inputs or checkpoints") == 6
    assert printed.count("The model gave NaN") == 2  # one worker's error stops both
    assert printed.count("division or modulo by zero") == 2
    for name, study in jobs.STUDIES.items():
        with subtests.test(name):
            alone = jobs.counted(study)
            first, second = (np.load(tmp_path / f"{name}-{rank}.npz") for rank in (0, 1))
            tiny.close(first["result"], alone["result"], 2e-3)
            np.testing.assert_array_equal(first["result"], second["result"])
            assert name not in jobs.DIVIDED or max(first["tokens"], second["tokens"]) < 0.8 * alone["tokens"]


def test_an_interrupted_or_killed_worker_ends_the_job_and_leaves_the_checkpoint_whole(llama, tmp_path, monkeypatch):
    expected = jobs.counted(jobs.atlas)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    for job, step in (("killed_in_training", 3), ("killed_in_indexing", 4)):  # after Ctrl-C, and after the kill
        (errors, status), (_, killed) = by_hand(job, tmp_path)
        assert (status, killed) == (1, -9) and "Worker 0 lost touch with another" in errors
        assert f"Resuming from step {step}" in errors
    tiny.close(np.load(tmp_path / "resumed-1.npy"), jobs.distilled(llama), 2e-3)
    resumed = jobs.counted(lambda model: jobs.atlas(model, cache=True))  # by one process
    tiny.close(resumed["result"], expected["result"], 2e-3)
    assert 0 < resumed["tokens"] < expected["tokens"]


def test_a_command_prints_and_writes_once(llama, tmp_path):
    llama.save(tmp_path / "model")
    (tmp_path / "text.txt").write_text("\n".join(tiny.TEXT), encoding="utf-8")
    line = "-m workbench prune model --mlp 0.5 --calibration text.txt --calibration-tokens 900 --out small --no-compare"
    (step,) = json.loads(torchrun(*line.split(), "--json", cwd=tmp_path))["steps"]
    expected = wb.prune(llama, mlp=0.5, calibration=tmp_path / "text.txt", calibration_tokens=900)
    assert step["kept"] == expected.report.to_dict()["kept"]
    tiny.close(jobs.logits(wb.load(tmp_path / "small")), jobs.logits(expected), 2e-3)


def test_work_that_is_not_divided(llama, monkeypatch):
    expected = wb.attribute(llama, tiny.CASES).scores
    for name, value in {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    refused = CliRunner().invoke(main, ["report", str(Path(__file__))])
    assert refused.exit_code == 2 and "report runs in one process" in refused.stderr
    monkeypatch.setenv("WORKBENCH_ALONE", "1")
    tiny.close(wb.attribute(llama, tiny.CASES).scores, expected)
