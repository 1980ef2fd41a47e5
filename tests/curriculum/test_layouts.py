"""The layouts of conversations and preferences. A sample is shown with what is trained on in angle brackets."""

import csv
import json
from itertools import groupby

import pyarrow
import pyarrow.parquet
import pytest

from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.chat import builders as chat
from tests.curriculum.chat_models import byte_tokenizer, jsonl, talk

TOKENIZER = byte_tokenizer(
    "{% for tool in tools or [] %}tool:{{ tool.function.name }}|{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SYSTEM = {"role": "system", "content": "s"}
FUNCTION = {"name": "f"}
CALL = {"name": "f", "arguments": '{"x": 1}'}

ONE_TURN = "user:q|assistant:<a|>"
WITH_SYSTEM = f"system:s|{ONE_TURN}"
WITH_INPUT = "user:q\n\nn|assistant:<a|>"
AFTER_A_TURN = f"user:x|assistant:y|{ONE_TURN}"
WITH_A_TOOL = 'tool:f|user:q|assistant:<f({"x": 1})|>tool:3|assistant:<a|>'


def said(content, role="assistant", **more):
    return {"role": role, "content": content, **more}


def shared(**turns):
    return [{"from": role, "value": content} for role, content in turns.items()]


def shown(sample):
    if "chosen" in sample:
        return shown(sample["chosen"]), shown(sample["rejected"])
    pairs = zip(sample["input_ids"].tolist(), sample["labels"].tolist(), strict=True)
    text = ""
    for is_target, stretch in groupby(pairs, lambda pair: pair[1] != -100):
        words = TOKENIZER.decode([token for token, _ in stretch])
        words = words.replace("<|im_end|>", "|").replace("<s>", "^").replace("</s>", "$")
        text += f"<{words}>" if is_target else words
    return text


def read(kind, place, rows, **arguments):
    """The samples and the notes. ``rows`` may be the name of a file."""
    context = Context(place, place / "cache", 0, 128, tokenizer=TOKENIZER, collate=list)
    built = kind(context, rows if isinstance(rows, str) else jsonl(place / "a.jsonl", rows), **arguments)
    return [shown(built[index]) for index in range(len(built))], " ".join(context.notes)


def as_csv(place, row):
    with (place / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    return "a.csv"


CONVERSATIONS = {
    "messages": ({"messages": talk("x", "y", "q", "a")}, f"user:x|assistant:<y|>{ONE_TURN}"),
    "UltraChat": ({"prompt": "q", "prompt_id": "1", "messages": talk("q", "a")}, ONE_TURN),
    "parts": ({"messages": talk([{"type": "text", "text": "q"}], "a")}, ONE_TURN),
    "weights": ({"messages": [*talk("x"), said("y", weight=0), *talk("q", "a")]}, AFTER_A_TURN),
    "ShareGPT": ({"conversations": shared(system="s", human="q", gpt="a")}, WITH_SYSTEM),
    "OpenHermes": ({"conversations": shared(human="q", gpt="a"), "system_prompt": "s"}, WITH_SYSTEM),
    "OpenOrca": ({"system_prompt": "s", "question": "q", "response": "a"}, WITH_SYSTEM),
    "Alpaca": ({"instruction": "q", "input": "n", "output": "a", "text": "Below is q n a"}, WITH_INPUT),
    "Alpaca without input": ({"instruction": "q", "input": "", "output": "a"}, ONE_TURN),
    "Alpaca with its prompt": ({"instruction": "q", "input": "n", "output": "a", "prompt": "q n a"}, WITH_INPUT),
    "Dolly": ({"instruction": "q", "context": "n", "response": "a", "category": "qa"}, WITH_INPUT),
    "input and output": ({"input": "q", "output": "a"}, ONE_TURN),
    "history in pairs": ({"instruction": "q", "output": "a", "history": [["x", "y"]]}, AFTER_A_TURN),
    "history in messages": ({"prompt": "q", "response": "a", "history": talk("x", "y")}, AFTER_A_TURN),
    "plain text": ({"prompt": "q", "completion": " a"}, "^q< a$>"),
    "plain text made from Alpaca": ({"instruction": "x", "output": "a", "prompt": "q", "completion": "a"}, "^q<a$>"),
    "prompt of messages": ({"prompt": talk("x", "y", "q"), "completion": [said("a")]}, AFTER_A_TURN),
    "messages and a completion": ({"messages": talk("x", "y", "q"), "completion": "a"}, AFTER_A_TURN),
    "OpenAI's tools": (
        {
            "messages": [
                *talk("q"),
                {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
                said("3", "tool"),
                said("a"),
            ],
            "tools": [{"type": "function", "function": FUNCTION}],
        },
        WITH_A_TOOL,
    ),
    "OpenAI's functions": (
        {
            "messages": [*talk("q"), said(None, function_call=CALL), said("3", "tool"), said("a")],
            "functions": [FUNCTION],
        },
        WITH_A_TOOL,
    ),
    "LLaMA-Factory's tools": (
        {
            "conversations": shared(human="q", function_call=json.dumps(CALL), observation="3", gpt="a"),
            "tools": json.dumps([FUNCTION]),
        },
        WITH_A_TOOL,
    ),
}


@pytest.mark.parametrize("layout", CONVERSATIONS)
def test_conversations(tmp_path, layout):
    row, expected = CONVERSATIONS[layout]
    assert read(chat.chat, tmp_path, [row])[0] == [expected]


WHOLE = {"chosen": talk("q", "a"), "rejected": talk("q", "b")}
TEXTS = {"chosen": "a", "rejected": "b"}
PREFERENCES = {
    "plain text": ({"prompt": "q", **TEXTS}, "^q<a$>"),
    "messages": ({"prompt": talk("q"), "chosen": [said("a")], "rejected": [said("b")]}, ONE_TURN),
    "whole conversations": (WHOLE, ONE_TURN),
    "UltraFeedback": ({"prompt": "q", "messages": talk("q", "a"), "score_chosen": 8.0, **WHOLE}, ONE_TURN),
    "prompt repeated": ({"prompt": talk("q"), **WHOLE}, ONE_TURN),
    "prompt before the request": ({"prompt": [SYSTEM], **WHOLE}, WITH_SYSTEM),
    "hh-rlhf": ({"chosen": "Human: q Assistant: a", "rejected": "Human: q Assistant: b"}, "^Human: q Assistant:< a$>"),
    "Orca": ({"system": "s", "question": "q", **TEXTS}, WITH_SYSTEM),
    "empty system": ({"system": "", "prompt": "q", **TEXTS}, ONE_TURN),
    "Alpaca": ({"instruction": "q", "input": "n", **TEXTS}, WITH_INPUT),
    "ShareGPT": (
        {"conversations": shared(human="q"), "chosen": shared(gpt="a")[0], "rejected": shared(gpt="b")[0]},
        ONE_TURN,
    ),
    "messages beside the last request": ({"prompt": "q", "messages": talk("x", "y", "q"), **TEXTS}, AFTER_A_TURN),
    "OpenAI": (
        {"input": {"messages": talk("q")}, "preferred_output": [said("a")], "non_preferred_output": [said("b")]},
        ONE_TURN,
    ),
}


@pytest.mark.parametrize("layout", PREFERENCES)
def test_preferences(tmp_path, layout):
    row, chosen = PREFERENCES[layout]
    rejected = chosen.replace("a|>", "b|>").replace("a$>", "b$>")
    assert read(chat.preferences, tmp_path, [row])[0] == [(chosen, rejected)]


@pytest.mark.parametrize("spelled", [json.dumps, repr])
def test_a_cell_may_hold_messages(tmp_path, spelled):
    assert read(chat.chat, tmp_path, as_csv(tmp_path, {"messages": spelled(talk("q", "a"))}))[0] == [ONE_TURN]
    name = as_csv(tmp_path, {side: spelled(messages) for side, messages in WHOLE.items()})
    assert read(chat.preferences, tmp_path, name)[0] == [(ONE_TURN, "user:q|assistant:<b|>")]


def test_an_answer_in_json_stays_a_text(tmp_path):
    samples, _ = read(chat.chat, tmp_path, [{"question": "q", "answer": '[{"x": 1}]'}])
    assert samples == ['user:q|assistant:<[{"x": 1}]|>']


@pytest.mark.parametrize(("header", "expected"), [("Prompt,Completion", "^q< a$>"), ("prompt, completion", "^q<a$>")])
def test_a_completion_keeps_its_first_space_unless_the_header_has_one_too(tmp_path, header, expected):
    (tmp_path / "a.csv").write_text(f"{header}\nq, a\n")
    assert read(chat.chat, tmp_path, "a.csv")[0] == [expected]


def test_the_keys_that_parquet_adds_to_messages_change_nothing(tmp_path):
    rows = [CONVERSATIONS["OpenAI's tools"][0], CONVERSATIONS["weights"][0]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(chat.chat, tmp_path, "a.parquet") == ([WITH_A_TOOL, AFTER_A_TURN], "")


def test_columns_that_are_not_used_are_named_with_a_key_that_uses_one(tmp_path):
    rows = [{"question": "q", "passage": "n", "answer": "a", "id": 1, "empty": None}]
    samples, notes = read(chat.chat, tmp_path, rows)
    assert samples == [ONE_TURN]
    assert "not used: 'passage', 'id'. If one belongs to the request, name it as in columns: {input:" in notes
    samples, notes = read(chat.chat, tmp_path, rows, columns={"input": "passage"})
    assert samples == [WITH_INPUT]
    assert "not used: 'id'." in notes


def test_missing_columns_are_named_with_a_key_that_finds_them(tmp_path):
    rows = [{"query": "q", "response": "a"}]
    with pytest.raises(ValueError, match=r"but have 'query', 'response'.* columns: \{prompt: your_column\}"):
        read(chat.chat, tmp_path, rows)
    samples, notes = read(chat.chat, tmp_path, rows, columns={"prompt": "query"})
    assert samples == ["^q<a$>"]
    assert "unless as_messages is true" in notes
    assert read(chat.chat, tmp_path, rows, columns={"prompt": "query"}, as_messages=True) == ([ONE_TURN], "")


def test_the_chosen_conversation_can_be_learned_from(tmp_path):
    row = PREFERENCES["UltraFeedback"][0]
    assert read(chat.chat, tmp_path, [row], columns={"completion": "chosen"})[0] == [ONE_TURN]


@pytest.mark.parametrize(
    ("kind", "whole", "lacking"),
    [
        (chat.chat, {"messages": talk("q", "a")}, {"messages": talk("q", None)}),
        (chat.chat, {"messages": talk("q", "a")}, {"messages": talk("q")}),
        (chat.chat, {"instruction": "q", "output": "a"}, {"instruction": "q", "output": "", "answer": "42"}),
        (chat.preferences, WHOLE, {"prompt": "", "chosen": "The cat", "rejected": "The dog"}),
        (chat.preferences, WHOLE, {"chosen": talk("q", "a"), "rejected": talk("q", "a")}),
    ],
)
def test_rows_that_lack_a_part_are_left_out_and_counted(tmp_path, kind, whole, lacking):
    samples, notes = read(kind, tmp_path, [whole, lacking])
    assert len(samples) == 1
    assert "1 of 2 rows are left out" in notes
    assert "The first is a.jsonl:2." in notes


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [said("q", "usr")]}, "unknown role 'usr'. Did you mean 'user'"),
        ({"messages": ["q", "a"]}, "messages are a list such as"),
        ({"messages": talk([{"type": "image"}], "a")}, "only text can be trained on"),
        ({"instruction": "q", "output": "a", "history": [1]}, "messages are a list such as"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, row, cause):
    with pytest.raises(ValueError, match=f"a.jsonl:2: {cause}"):
        read(chat.chat, tmp_path, [{"messages": talk("q", "a")}, row])


def test_two_whole_texts_are_not_split_into_messages_at_a_guess(tmp_path):
    with pytest.raises(ValueError, match="as_messages needs a prompt"):
        read(chat.preferences, tmp_path, [PREFERENCES["hh-rlhf"][0]], as_messages=True)
