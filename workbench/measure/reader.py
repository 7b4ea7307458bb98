"""A small local model that settles replies which the rules cannot read."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM

from workbench.measure.replies.checks import UNREAD, Judgement
from workbench.measure.replies.question import Question
from workbench.measure.replies.turns import as_turn
from workbench.model.side_models import load_side_model
from workbench.support.errors import WorkbenchError, naming
from workbench.support.storage import PathLike

FLAN = "google/flan-t5-base"
# It is not shown the question, which it would answer from its own knowledge whatever the reply said.
_PROMPT = """Premise: {reply}
Hypothesis: The answer is {answer}.
Does the premise entail the hypothesis? yes or no"""
_MAX_ANSWERS = 4  # of the right ones, and of the wrong ones
_MAX_CHARACTERS = 600  # of a reply, and of an answer


class ReplyReader:
    """Asks an encoder-decoder model which answers follow from a reply."""

    def __init__(self, source: PathLike) -> None:
        def check_config(config: Any) -> None:
            if not config.is_encoder_decoder:
                raise WorkbenchError(f"{source} is not an encoder-decoder model. Give one like {FLAN}.")

        self._model = load_side_model(source, AutoModelForSeq2SeqLM, check_config)
        self._yes = self._model.tokenizer.encode("yes", add_special_tokens=False)[0]
        self._no = self._model.tokenizer.encode("no", add_special_tokens=False)[0]

    def settle(self, text: str, question: Question) -> Judgement:
        """The reply stays unread unless it entails the answers of one side alone."""
        if question.kind not in ("exact", "letter") or (question.stem and question.is_plain):
            return UNREAD
        reply = f"{question.stem} {as_turn(text, False, question).text}".strip()
        entailed = []
        for is_right, answers in ((True, question.rights), (False, question.wrongs)):
            for answer in answers[:_MAX_ANSWERS]:
                if self._entails(reply, question.options.get(answer, answer)):
                    entailed.append(Judgement(is_right, answer))
                    break
        return entailed[0] if len(entailed) == 1 else UNREAD

    def _entails(self, reply: str, answer: str) -> bool:
        prompt = _PROMPT.format(reply=reply[:_MAX_CHARACTERS], answer=answer[:_MAX_CHARACTERS])
        inputs = self._model.tokenizer(prompt, return_tensors="pt", verbose=False)
        start = torch.tensor([[self._model.hf.config.decoder_start_token_id]])
        logits = self._model.run(**inputs, decoder_input_ids=start).logits[0, 0]
        return bool(logits[self._yes] >= logits[self._no])


def load_reader(source: PathLike) -> ReplyReader:
    """The reader at a hub id or in a folder. The latest one stays loaded."""
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(f"reader must be the hub id or folder of a model like {FLAN!r}, not {source!r:.80}.")
    with naming("The reader cannot be loaded, and you may leave it out"):
        return _loaded(source)


_loaded: Callable[..., ReplyReader] = lru_cache(maxsize=1)(ReplyReader)
