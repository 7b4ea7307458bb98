"""A small local model that settles replies which the rules cannot read."""

import os
from functools import lru_cache

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from workbench.loading.hub import read_tokenizer, resolve_source, translate_errors, weight_files
from workbench.loading.provenance import log_checkpoint
from workbench.measure.replies.checks import UNREAD, Judgement
from workbench.measure.replies.question import Question
from workbench.measure.replies.turns import as_turn
from workbench.support.errors import WorkbenchError, naming
from workbench.support.runlog import pinned_revision
from workbench.support.storage import PathLike

FLAN = "google/flan-t5-base"
# It is not shown the question, which it would answer from its own knowledge whatever the reply said.
_PROMPT = """Premise: {reply}
Hypothesis: The answer is {answer}.
Does the premise entail the hypothesis? yes or no"""
_ANSWERS, _CHARACTERS = 4, 600  # the most that it is shown of each side's answers, and of a reply


class Reader:
    def __init__(self, name: str) -> None:
        with translate_errors(name, None):
            options = {"revision": pinned_revision(name, None), "trust_remote_code": False}
            if not AutoConfig.from_pretrained(name, **options).is_encoder_decoder:
                raise WorkbenchError(f"{name} is not an encoder-decoder model. Give one like {FLAN}.")
            self._tokenizer = read_tokenizer(name, None)
            weight_files(name, None)
            self._model = AutoModelForSeq2SeqLM.from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, **options
            )
        log_checkpoint(name, None)
        self._yes_and_no = [self._tokenizer.encode(word, add_special_tokens=False)[0] for word in ("yes", "no")]

    def settle(self, text: str, question: Question) -> Judgement:
        """The reply stays unread unless it entails the answers of one side alone."""
        if question.kind not in ("exact", "letter") or (question.stem and question.is_plain):
            return UNREAD
        reply = f"{question.stem} {as_turn(text, False, question).text}".strip()
        entailed = []
        for right, answers in ((True, question.rights), (False, question.wrongs)):
            for answer in answers[:_ANSWERS]:
                if self._entails(reply, question.options.get(answer, answer)):
                    entailed.append(Judgement(right, answer))
                    break
        return entailed[0] if len(entailed) == 1 else UNREAD

    @torch.no_grad()
    def _entails(self, reply: str, answer: str) -> bool:
        prompt = _PROMPT.format(reply=reply[:_CHARACTERS], answer=answer[:_CHARACTERS])
        start = torch.tensor([[self._model.config.decoder_start_token_id]])
        logits = self._model(
            **self._tokenizer(prompt, return_tensors="pt", verbose=False), decoder_input_ids=start
        ).logits
        return bool(logits[0, 0, self._yes_and_no].argmax() == 0)


def load_reader(source: PathLike) -> Reader:
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(f"reader must be the hub id or folder of a model like {FLAN!r}, not {source!r:.80}.")
    with naming("The reader cannot be loaded, and you may leave it out"):
        return _loaded(resolve_source(source, None))


_loaded = lru_cache(maxsize=1)(Reader)
