import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
import tiny
import torch
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx
from transformers import AutoModelForCausalLM, BertConfig, LlamaConfig

import workbench as wb
from workbench.model.families import FAMILIES, Anatomy


@pytest.fixture
def folder(tmp_path):
    tiny.stock().bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return tmp_path


def test_every_family_has_a_tiny_model():
    assert {kind for kind, _ in tiny.CONFIGS.values()} == set(FAMILIES)


def test_a_folder_loads_with_the_same_logits(model, tmp_path):
    model.hf.save_pretrained(tmp_path)
    loaded = wb.load(tmp_path, model.tokenizer, device="cpu")
    ids = model.tokenize("The keys to the cabinet")
    tiny.close(tiny.logits(loaded, ids), tiny.logits(model, ids))


def test_the_cpu_default_is_float32_whatever_was_stored(folder):
    assert wb.load(str(folder), device="cpu").hf.dtype == torch.float32
    half = wb.load(folder, device="cpu", dtype="bfloat16")
    assert half.hf.dtype == torch.bfloat16
    tiny.close(wb.attribute(half, tiny.CASES).baseline, tiny.margins(wb.load(folder, device="cpu")), 0.2)


def test_anatomy_resolves_on_the_meta_device(model):
    with torch.device("meta"):
        anatomy = Anatomy(AutoModelForCausalLM.from_config(model.hf.config))
    assert (anatomy.n_layers, anatomy.d_mlp, anatomy.n_heads) == (3, 48, 4)


def test_a_model_too_big_is_refused_from_its_config_alone(tmp_path):
    LlamaConfig(
        hidden_size=65536, intermediate_size=262144, num_hidden_layers=64, num_attention_heads=64
    ).save_pretrained(tmp_path)
    with pytest.raises(wb.WorkbenchError, match=r"too big for memory.*GB is free"):
        wb.load(tmp_path)


def test_other_kinds_of_model_are_refused(tmp_path):
    BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path)
    with pytest.raises(wb.WorkbenchError, match=r"\(bert\) is not supported"):
        wb.load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel"}))
    with pytest.raises(wb.WorkbenchError, match="not supported"):
        wb.load(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="not a causal language model"):
        wb.load(tiny.stock().model, tiny.tokenizer())


def test_broken_folders_are_explained(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    with pytest.raises(wb.WorkbenchError, match="would be random"):
        wb.load(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(wb.WorkbenchError, match="whole safetensors weights"):
        wb.load(folder)
    with pytest.raises(wb.WorkbenchError, match="not a folder with a config"):
        wb.load(folder / "absent")


def test_bad_arguments_are_explained(folder):
    for source, options, message in (
        (tiny.stock(), {}, "needs its tokenizer"),
        (tiny.stock(), {"tokenizer": tiny.tokenizer(), "dtype": "float16"}, "used as it is"),
        (folder, {"device": "cuda:99"}, "not available"),
        (folder, {"dtype": "int3"}, "dtype must be"),
        (folder, {"revision": "main"}, "only hub models"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.load(source, **options)


class FakeHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        errors = {"gated": (403, "GatedRepo"), "dated": (404, "RevisionNotFound")}
        status, code = next((error for word, error in errors.items() if word in self.path), (404, "RepoNotFound"))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


def test_each_hub_failure_has_its_own_message(tmp_path):
    script = """
import huggingface_hub.constants, workbench as wb
for name, revision in (("a/unknown", None), ("a/gated", None), ("a/dated", "v9"), ("a/offline", None)):
    huggingface_hub.constants.HF_HUB_OFFLINE = name == "a/offline"
    try:
        wb.load(name, revision=revision)
    except wb.WorkbenchError as error:
        print(error)
"""
    with HTTPServer(("127.0.0.1", 0), FakeHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        done = subprocess.run([sys.executable, "-c", script], env=os.environ | hub, capture_output=True, text=True)
        server.shutdown()
    expected = ["Unknown model 'a/unknown'", "a/gated is gated", "a/dated has no revision 'v9'", "Cannot reach the hub"]
    assert [line[: len(start)] for line, start in zip(done.stdout.splitlines(), expected, strict=False)] == expected, (
        done
    )


@pytest.mark.parametrize("use", [wb.load, lambda name: wb.find_concept(tiny.build(), "dates", embedder=name)])
def test_a_hub_model_with_only_pickled_weights_is_refused_and_never_converted(llama, tmp_path, monkeypatch, use):
    """The model is in a cache of our own, and the hub is never asked."""
    repository, commit = tmp_path / "models--a--pickled", "0" * 40
    snapshot = llama.save(repository / "snapshots" / commit)
    (snapshot / "model.safetensors").rename(snapshot / "pytorch_model.bin")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *args, **options: pytest.fail("loaded"))
    with pytest.raises(wb.WorkbenchError, match="no safetensors weights"):
        use("a/pickled")


def bare_status(code):
    """As from a mirror that does not name the error in a header."""
    return HfHubHTTPError("refused", response=httpx.Response(code, request=httpx.Request("GET", "http://localhost")))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), "Memory ran out"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Memory ran out"),
        (MemoryError(), "Memory ran out"),
        (httpx.ReadError("reset by peer"), "broke off"),
        (OSError("Consistency check failed: file should be of size 9"), "broke off"),
        (bare_status(404), "Unknown model"),
        (bare_status(503), "Cannot reach the hub"),
    ],
)
def test_a_failure_while_loading_is_not_blamed_on_the_weights(llama, tmp_path, error, message):
    failing = mock.patch("transformers.AutoModelForCausalLM.from_pretrained", side_effect=error)
    with failing, pytest.raises(wb.WorkbenchError, match=message):
        wb.load(llama.save(tmp_path))


def test_a_gpu_that_torch_cannot_use_is_mentioned(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="cannot use its driver"):
        assert wb.load(llama.save(tmp_path)).device.type == "cpu"


def test_cudnn_attention_is_off_only_while_we_run(llama):
    seen = []
    with llama.edit("blocks.0.hook_resid_pre", lambda x: seen.append(torch.backends.cuda.cudnn_sdp_enabled())):
        wb.generate(llama, "The", max_new_tokens=1)
        wb.score(llama, tiny.CASES[0])
    assert seen == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()
