"""What fine-tuning reads, and which characters of it are learned."""

import json

import pandas as pd
import pytest
import tiny

import workbench as wb
from workbench.cases.examples import Completion, read_examples
from workbench.model.families import Anatomy
from workbench.training.examples import ExampleTask, render_example

# It writes tools, thoughts and calls, and drops the thoughts of earlier turns, as current templates do.
AGENT = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
NO_STOP = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
ASK, REPLY = {"role": "user", "content": "Où est la clé ?"}, {"role": "assistant", "content": "Ici, à 1,5 m."}
CALL = {"type": "function", "function": {"name": "open_door", "arguments": '{"floor": 2}'}}
TOOL = {"type": "function", "function": {"name": "open_door"}}


def learned(model, record, template=AGENT):
    model.tokenizer.chat_template = template
    text, spans = render_example(model, read_examples([record])[0])
    return [text[start:end] for start, end in spans]


def test_calls_thoughts_white_space_and_stops_are_learned_and_nothing_else(llama):
    messages = [
        ASK,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "Open."},
        {"role": "assistant", "content": "  done\n", "reasoning_content": "It opened."},
    ]
    record = {"messages": messages, "tools": [TOOL]}
    expected = ['{"name": "open_door", "arguments": {"floor": 2}}</s>', "<think>It opened.</think>  done\n</s>"]
    assert learned(llama, record) == expected
    (example,) = read_examples([record])
    task = ExampleTask(llama, [example], [0])
    stock = llama.tokenizer.apply_chat_template(example, tools=[TOOL], return_dict=False)
    assert list(task.sequences[0].ids) == stock[: len(task.sequences[0].ids)]
    assert llama.tokenizer.decode(task.targets[0]) == "".join(expected)


def test_a_call_ends_with_its_own_stop_and_not_with_the_tools_header(llama):
    llama.tokenizer.add_tokens(["<|call|>"], special_tokens=True)
    template = AGENT.replace("</s>", "{{ '<|call|>' if m.tool_calls else '</s>' }}").replace(
        "}}\n{% endfor", "}}{% endfor"
    )
    template = template.replace("c.function | tojson", "'' + c.function.name + c.function.arguments")  # only as text
    messages = [ASK, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "Open."}, REPLY]
    assert learned(llama, messages, template)[0] == 'open_door{"floor": 2}<|call|>'


def test_the_last_reply_learns_a_stop_that_the_template_leaves_out(llama):
    assert learned(llama, [ASK, REPLY, ASK, REPLY], NO_STOP) == [REPLY["content"], REPLY["content"] + "</s>"]


@pytest.mark.parametrize("extra", [{"tool_calls": [CALL]}, {"reasoning_content": "Hmm."}])
def test_what_the_template_would_drop_is_refused(llama, extra):
    with pytest.raises(wb.WorkbenchError, match="does not write"):
        learned(llama, [ASK, REPLY | extra], tiny.TEMPLATE)


def test_what_is_marked_as_bad_has_no_effect(llama):
    assert learned(llama, [ASK, REPLY | {"content": "Nowhere.", "weight": 0}, ASK, REPLY]) == ["Ici, à 1,5 m.</s>"]
    good = [{"prompt": text[:20], "completion": text[20:40], "label": True} for text in tiny.TEXT[:3]]
    runs = [wb.finetune(llama, [*good, {"prompt": "It is", "completion": bad, "label": False}]) for bad in ("a", "b c")]
    tiny.close(*(tiny.margins(tuned) for tuned in runs), 0)
    tiny.far(tiny.margins(runs[0]), tiny.margins(llama))


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ([ASK, REPLY], None),
        ({"messages": [ASK | {"content": [{"type": "text", "text": ASK["content"]}]}, REPLY]}, None),
        (
            {"conversations": [{"from": "human", "value": ASK["content"]}, {"from": "gpt", "value": "Ici, à 1,5 m."}]},
            None,
        ),
        ({"instruction": ASK["content"], "input": "", "output": REPLY["content"]}, None),
        ({"prompt": [ASK], "completion": [REPLY]}, None),
        ({"q": ASK["content"], "a": REPLY["content"]}, {"instruction": "q", "output": "a"}),
    ],
    ids=["list", "OpenAI", "ShareGPT", "Alpaca", "prompt and completion", "columns"],
)
def test_each_kind_of_file_gives_the_same_conversation(tmp_path, record, columns):
    (tmp_path / "a.jsonl").write_text(2 * f"{json.dumps(record)}\r\n", "utf-8-sig", newline="")
    (tmp_path / "a.json").write_text(json.dumps([record] * 2, indent=2, ensure_ascii=False), "utf-16")
    for path in tmp_path.iterdir():
        found = read_examples(path, columns)
        assert [[{"role": m["role"], "content": m["content"]} for m in each] for each in found] == [[ASK, REPLY]] * 2


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
def test_a_table_reads_alike_however_a_spreadsheet_saved_it(tmp_path):
    frame = pd.DataFrame(
        {"prompt": ["Où est la clé ?", "007"], "completion": ["Ici,\nà côté.", "1.50"], "label": [1, 0]}
    )
    frame.to_csv(tmp_path / "a.csv", index=False, sep=";", encoding="cp1252", lineterminator="\r\n")
    frame.to_csv(tmp_path / "a.tsv", index=False, sep="\t", encoding="utf-16")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert read_examples(path) == [Completion("Où est la clé ?", "Ici,\nà côté."), Completion("007", "1.50", False)]


def test_nothing_is_held_out_unasked_and_a_held_out_copy_is_not_trained_on(llama):
    examples = [text[:40].strip() for text in tiny.TEXT[:4]]
    report = wb.finetune(llama, examples, epochs=1).report
    assert report.recipe.rows == [0, 1, 2, 3] and "overfits" not in repr(report)
    report = wb.finetune(llama, examples, epochs=30, learning_rate=0.01, held_out=[examples[2] + " "]).report
    assert report.recipe.rows == [0, 1, 3] and "It overfits" not in repr(report)


def test_a_run_keeps_its_template_arguments(llama, tmp_path):
    llama.tokenizer.chat_template = "{{ mood }}" + tiny.TEMPLATE
    llama.save(tmp_path / "base")
    examples = [[ASK, REPLY | {"content": text[:30]}] for text in tiny.TEXT[:4]]
    calm = wb.load(tmp_path / "base", template_args={"mood": "Be calm."})
    tuned = wb.finetune(calm, examples, epochs=1, checkpoint=tmp_path / "run")
    with pytest.raises(wb.WorkbenchError, match="differs in: template_args"):
        wb.finetune(wb.load(tmp_path / "base"), examples, epochs=1, checkpoint=tmp_path / "run")
    saved = wb.load(tuned.save(tmp_path / "tuned"))
    tiny.close(*(wb.influence(each, examples, tiny.CASES[0]).scores for each in (tuned, saved)))


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_a_sparse_model_keeps_its_zeros(llama, share):
    sparse = wb.load(wb.sparsify(llama, share, method="magnitude").hf, llama.tokenizer)
    tuned = wb.finetune(sparse, [text[:40] for text in tiny.TEXT[:4]])
    before, after = (Anatomy(model.hf).down[0].weight for model in (sparse, tuned))
    assert (before == 0).equal(after == 0) and not before.equal(after)
