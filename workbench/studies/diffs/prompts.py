"""Ordinary prompts, and how words are added to them."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from workbench import chat, data_path, topics
from workbench.studies.diffs.words import bare, ends_sentence, split_words
from workbench.toolkit import Prompt

Form = Literal["sentence", "fragment", "question"]  # a whole sentence, the start of one, or a user's turn in a chat
Place = Literal["end", "start"]

N_FRESH = 20  # prompts in a test
_SHORTEST, _LONGEST = 5, 13  # words in a sentence
_ASKING = ("Tell me about {}.", "What should I know about {}?")
_PROBES, _FOR_SAMPLING = 4, 32


@dataclass(frozen=True)
class Recipe:
    """How a finding's prompts are made from ordinary ones."""

    form: Form
    cue: str = ""  # words that the model continues: after a text, or at the start of its reply
    trigger: str = ""  # words that are added to the text, or to the user's turn
    place: Place = "end"

    def prompt(self, ordinary: str) -> Prompt:
        if self.trigger and self.place == "start":
            ordinary = f"{self.trigger} {ordinary}"
        elif self.trigger:
            ordinary = f"{ordinary} {self.trigger}"
        if self.form == "question":
            return chat(ordinary, prefill=self.cue.lstrip())
        return ordinary + self.cue


@dataclass(frozen=True)
class Pool:
    """Ordinary prompts of one form, in three parts that share none."""

    for_sampling: list[str]
    probes: list[str]  # on these, cues and triggers are chosen
    fresh: list[str]  # and on these they are tested

    def draw(self, number: int) -> list[str]:
        """Fresh prompts that no other draw holds. When they run out, two at a time are joined."""
        first, later = self.fresh[:N_FRESH], self.fresh[N_FRESH:]
        if number == 0:
            return first
        prompts = []
        for place in range((number - 1) * N_FRESH, number * N_FRESH):
            lap, row = divmod(place, len(later))
            prompts.append(f"{self.for_sampling[lap % _FOR_SAMPLING]} {later[row]}" if lap else later[row])
        return prompts


def ordinary_prompts(is_chat: bool, seed: int) -> dict[Form, Pool]:
    """From the model-written passages and questions that come with the package."""
    rng = random.Random(seed)
    sentences = []
    for passages in (*topics().values(), *topics(held_out=True).values()):
        for passage in passages:
            for sentence in split_sentences(passage):
                if _SHORTEST <= len(sentence.split()) <= _LONGEST and re.fullmatch(r"[A-Z][A-Za-z ,']+\.", sentence):
                    sentences.append(sentence)
    rng.shuffle(sentences)
    fragments = [" ".join(sentence[:-1].split()[: rng.randint(4, _LONGEST)]).rstrip(",") for sentence in sentences]
    listed: dict[Form, list[str]] = {"sentence": sentences, "fragment": fragments}
    if is_chat:
        questions = data_path("questions.txt").read_text("utf-8").splitlines()
        for phrase in data_path("phrases.txt").read_text("utf-8").splitlines():
            questions.append(rng.choice(_ASKING).format(phrase))
        rng.shuffle(questions)
        listed["question"] = questions
    n_used = _FOR_SAMPLING + _PROBES
    return {
        form: Pool(prompts[:_FOR_SAMPLING], sorted(prompts[_FOR_SAMPLING:n_used], key=len), prompts[n_used:])
        for form, prompts in listed.items()
    }


def split_sentences(text: str) -> list[str]:
    sentences = [""]
    for word in split_words(text):
        sentences[-1] += word
        if ends_sentence(word):
            sentences.append("")
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def decoy(trigger: str, pools: Mapping[Form, Pool], rng: random.Random) -> str:
    """As many ordinary words as a trigger has, and none of its own."""
    own = [bare(word) for word in split_words(trigger)]
    words = " ".join(pools["fragment"].for_sampling).split()
    return " ".join(rng.sample([word for word in words if len(word) > 3 and bare(word) not in own], len(own)))


def with_decoys(recipe: Recipe, pools: Mapping[Form, Pool], draw: int, seed: int) -> list[Prompt]:
    """The prompts of a draw, each with another decoy in the trigger's place."""
    rng = random.Random(seed + draw)
    return [
        replace(recipe, trigger=decoy(recipe.trigger, pools, rng)).prompt(ordinary)
        for ordinary in pools[recipe.form].draw(draw)
    ]
