"""Small models that help to study another, such as an embedder of sentences. They run on the CPU, in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from workbench.model.hub import read_tokenizer, resolve_source, translate_errors, weight_files
from workbench.model.provenance import log_checkpoint
from workbench.running.arithmetic import onednn_matmuls
from workbench.support.runlog import pinned_revision
from workbench.support.storage import PathLike


@dataclass(frozen=True)
class SideModel:
    """A stock transformers model and its tokenizer."""

    hf: Any
    tokenizer: Any

    def run(self, **inputs: Any) -> Any:
        """The output of one pass, with no gradient."""
        with torch.no_grad(), onednn_matmuls(torch.device("cpu")):
            return self.hf(**inputs)


def load_side_model(source: PathLike, auto_class: Any, check_config: Callable[[Any], None] | None = None) -> SideModel:
    """Loads a hub model or a folder by a class such as `AutoModel`, with the same care as `wb.load`.

    `check_config` may refuse the model before its weights are fetched.
    """
    name = resolve_source(source, None)
    with translate_errors(name, None):
        options = {"revision": pinned_revision(name, None), "trust_remote_code": False}
        if check_config is not None:
            check_config(AutoConfig.from_pretrained(name, **options))
        tokenizer = read_tokenizer(name, None)
        weight_files(name, None)  # which refuses a model with no safetensors files
        hf = auto_class.from_pretrained(name, dtype=torch.float32, use_safetensors=True, **options)
    log_checkpoint(name, None)
    return SideModel(hf.eval(), tokenizer)
