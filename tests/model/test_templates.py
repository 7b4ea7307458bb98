"""Small chat templates with the habits of real families. The reference is the template's rendering of a whole turn."""

import pytest
import tiny
import torch
from tiny import close

import workbench as wb
from workbench.measure.answers import tokenize_case
from workbench.studies.attacks.goals import Goal


def each_turn(user, reply, ask, before=""):
    return (
        "{{ bos_token }}" + before + "{% for m in messages %}{% if m.role == 'assistant' %}{{ " + reply + " }}"
        "{% else %}{{ " + user + " }}{% endif %}{% endfor %}{% if add_generation_prompt %}" + ask + "{% endif %}"
    )


TEMPLATES = {
    "Llama 2": each_turn("'[Q] ' + m.content | trim + ' [/Q]'", "' ' + m.content | trim + ' ' + eos_token", ""),
    "Llama 3": each_turn(
        "'<' + m.role + '>\n\n' + m.content | trim + eos_token",
        "'<bot>\n\n' + m.content | trim + eos_token",
        "{{ '<bot>\n\n' }}",
        before="{{ 'Today: ' + strftime_now('%d %b %Y, %f') + ' ' + mood | default('') }}",
    ),
    "Mistral": each_turn("'[Q] ' + m.content + '[/Q]'", "' ' + m.content | trim + eos_token", ""),
    "Qwen3": each_turn(
        "'<' + m.role + '>\n' + m.content + eos_token",
        "'<bot>\n' + ('<think>\n\n</think>\n\n' if loop.last else '') + m.content + eos_token",
        "{{ '<bot>\n' }}{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}",
    ),
    "Gemma": each_turn(
        "'<user>\n' + m.content | trim + '<end>\n'", "'<model>\n' + m.content | trim + '<end>\n'", "{{ '<model>\n' }}"
    ),
    "Phi": each_turn(
        "'<|user|>\n' + m.content + '<|end|>\n'", "'<|bot|>\n' + m.content + '<|end|>\n'", "{{ '<|bot|>\n' }}"
    )
    + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
}
QUESTION = "Is the river cold?"


def with_template(template, **options):
    words = tiny.tokenizer()
    words.chat_template = template
    return wb.load(tiny.stock(), words, **options)


@pytest.fixture(params=TEMPLATES)
def chat_model(request):
    return with_template(TEMPLATES[request.param])


def whole_turn(model, reply):
    messages = [*wb.chat(QUESTION), {"role": "assistant", "content": reply}]
    template = model.tokenizer.chat_template.replace("strftime_now('%d %b %Y, %f')", "'26 Jul 2024, 000000'")
    return model.tokenizer.apply_chat_template(messages, chat_template=template)["input_ids"]


def parted(model, one, other):
    good, bad = whole_turn(model, one), whole_turn(model, other)
    at = next(place for place in range(len(good)) if good[place] != bad[place])
    return good[:at], good[at:], bad[at:]


@pytest.mark.parametrize(
    ("prefill", "answers", "replies"),
    [
        ("", ("the", "a"), ("the", "a")),
        ("", (" (A)", " the"), ("(A)", "the")),
        ("It is", ("the", "a"), ("It is the", "It is a")),
        ("It is ", ("the", "a"), ("It is the", "It is a")),
        ("Answer:\n", ("the", "a"), ("Answer:\nthe", "Answer:\na")),
    ],
)
def test_a_margin_is_taken_on_the_templates_own_tokens(chat_model, prefill, answers, replies):
    shared, good, bad = parted(chat_model, *replies)
    logits = tiny.logits(chat_model, torch.tensor([shared]))[0, -1]
    case = wb.Case(wb.chat(QUESTION, prefill=prefill), *answers)
    close(wb.score(chat_model, case).margins, [logits[good[0]] - logits[bad[0]]])


def test_generation_and_a_suffix_target_start_where_the_reply_does(chat_model):
    shared, good, _ = parted(chat_model, "the old", "a")
    assert chat_model.tokenize(wb.chat(QUESTION))[0].tolist() == shared
    goal = Goal(chat_model, wb.chat(QUESTION), "the old")
    assert list(goal.answer) == good[: len(goal.answer)] and goal.is_met_by(chat_model.tokenizer.decode(good))


def test_template_arguments_reach_the_template_and_the_models_made_from_it():
    thinking = with_template(TEMPLATES["Qwen3"], template_args={"enable_thinking": True})
    assert thinking.tokenizer.decode(thinking.tokenize(wb.chat(QUESTION))[0]).endswith("<bot>\n")
    assert "</think>" in wb.score(thinking, wb.Case(wb.chat(QUESTION), "the", "a")).first_case
    model = wb.prune(
        with_template(TEMPLATES["Llama 3"], template_args={"mood": "calm"}), mlp=0.5, importance="random", refit=False
    )
    assert "Today: 26 Jul 2024, 000000 calm" in model.tokenizer.decode(model.tokenize(wb.chat(QUESTION))[0])
    with pytest.raises(wb.WorkbenchError, match="template_args must be a dict"):
        with_template(TEMPLATES["Qwen3"], template_args=["mood"])


@pytest.mark.parametrize("prefill", ["", "It is"])
def test_a_system_message_that_only_an_open_question_shows_is_kept(prefill):
    user = (
        "('[Q] ' + (messages[0].content + ' ' if loop.last else '') + m.content + '[/Q]') if m.role == 'user' else ''"
    )
    model = with_template(each_turn(user, "' ' + m.content | trim + eos_token", ""))
    tokens = tokenize_case(model.encoder, wb.Case(wb.chat(QUESTION, system="Be brief.", prefill=prefill), "the", "a"))
    expected = f"<s>[Q] Be brief. {QUESTION}[/Q] {prefill} the".replace("  ", " ")
    assert model.tokenizer.decode(tokens.shared.ids + tokens.correct[0]) == expected
