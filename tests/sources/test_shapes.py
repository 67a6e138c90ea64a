import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError
from ruamel.yaml import YAML

from aios_ray.errors import AiosError
from aios_ray.job.source import Source
from aios_ray.sources import reader_options
from aios_ray.sources.samples import Conversation
from tests.sources.support import samples, talk, write
from tests.support import chat, write_jsonl

pytestmark = pytest.mark.usefixtures("no_pause")


@pytest.fixture
def read(tmp_path):
    """The samples of some records, which must be the same through blocks."""

    def read(*records, **settings):
        found = samples(write_jsonl(tmp_path / "a.jsonl", records), **settings)
        assert samples(tmp_path, blocks=True, **settings) == found
        return found

    return read


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


LONG = [("system", "Be brief."), ("user", "a"), ("assistant", "b"), ("user", "c\n\nd"), ("assistant", "e")]
SHAREGPT = turns(("human", "a"), ("gpt", "b"), ("human", "c\n\nd"), ("gpt", "e"), keys=("from", "value"))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns(*LONG), "id": 7, "text": "a rendering", "images": []},
        {"messages": json.dumps(turns(*LONG))},
        {"messages": turns(*[(role.title(), [{"type": "text", "text": text}]) for role, text in LONG])},
        {"conversations": SHAREGPT, "system": "Be brief.", "tools": ""},
        {"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT], "tools": "[]"},
        {"instruction": "c", "input": "d", "output": "e", "system": "Be brief.", "history": [["a", "b"]]},
        {"prompt": turns(*LONG[:4]), "completion": turns(LONG[4])},
    ],
)
def test_every_shape_of_a_conversation(read, record):
    assert read(record) == [Conversation(turns(*LONG))]


def test_each_record_has_its_own_shape(read):
    assert read(
        {"prompt": "a", "completion": "b"},
        {"question": "a", "answer": "b", "messages": None},
        {"instruction": "a", "input": "", "output": "b", "system": "", "history": []},
        {"input": "a", "output": "b"},
        {"text": " a\nb "},
    ) == [*[talk("a", "b")] * 4, " a\nb "]


@pytest.mark.parametrize("number", ["42", "0", "3.50", "-1e3", "123456789012345678901234567890"])
def test_an_answer_that_is_a_number_is_its_text(tmp_path, number):
    path = write(tmp_path / "a.jsonl", f'{{"question": "q", "answer": {number}}}')
    assert samples(path) == samples(tmp_path, blocks=True) == [talk("q", number)]


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"q": "a", "r": "b", "text": "x"}, {"prompt": "q", "completion": "r"}, talk("a", "b")),
        ({"q": "a", "answer": "b"}, {"prompt": "q"}, talk("a", "b")),
        ({"body": "a", **chat("x", "y")}, {"text": "body"}, "a"),
        ({"chosen": chat("a", "b")["messages"], **chat("x", "y")}, {"messages": "chosen"}, talk("a", "b")),
        (
            {"messages": turns(("user", "a"), keys=("who", "says"))},
            {"role": "who", "content": "says"},
            talk("a"),
        ),
    ],
)
def test_columns_map_other_names(read, record, columns, expected):
    assert read(record, columns=columns) == [expected]


def test_only_columns_change_the_options():
    options = reader_options(Source(path="a", columns={"prompt": "q"}))
    assert options == reader_options(Source(path="b", columns={"prompt": "q"}, split="test"))
    assert options != reader_options(Source(path="a"))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"columns": {"query": "prompt"}}, "'query' is not a part of a sample"),
        ({"columns": {"text": "a", "prompt": "b"}}, "map only one"),
        ({"columns": {"answer": "a"}}, "Write `completion` instead"),
        ({"revision": "v2"}, "only an hf:// dataset"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, problem):
    with pytest.raises(ValidationError, match=problem):
        Source(path="a", **settings)


@pytest.mark.parametrize("count", [1, 500])
def test_an_unknown_shape_shows_a_setting_that_works(tmp_path, count):
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "the ask": "a", "reply": "b"}] * count)
    with pytest.raises(AiosError, match=r"a\.jsonl, line 1: .*'id', 'the ask', 'reply'") as caught:
        samples(path)
    setting = YAML(typ="safe").load(re.search("columns: .*", str(caught.value))[0])
    assert samples(path, **setting) == [talk("a", "b")] * count
    with pytest.raises(AiosError, match="`columns` names 'body', which the records lack"):
        samples(path, columns={"text": "body"})


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"stray": 1}, "unknown shape"),
        ({"text": " "}, "empty sample"),
        ({"messages": []}, "empty sample"),
        ({"messages": 5}, "wrong type"),
        ({"messages": ["hi"]}, "wrong type"),
        ({"messages": "hi"}, "invalid JSON"),
        ({"messages": [{"content": "a"}]}, "no role"),
        ({"messages": turns((["user"], "a"))}, "unknown role"),
        ({"messages": turns(("user", None))}, "missing value"),
        ({"question": "a", "answer": ""}, "missing value"),
        ({"question": "a", "answer": {"text": "b"}}, "wrong type"),
        ({"conversations": [{"from": "function_call", "value": "{oops"}]}, "invalid JSON"),
    ],
)
def test_one_bad_record_is_only_a_bad_sample(read, record, reason):
    bad, good = read(record, {"text": "a"})
    assert (bad.reason, good) == (reason, "a")


@pytest.mark.parametrize(
    "record",
    [
        chat([{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "a.png"}}], "b"),
        chat([{"image": "a.png"}], "b"),
        {**chat("<image>a", "b"), "images": ["a.png"]},
        {"question": "a", "answer": "b", "image": {"bytes": "..."}},
    ],
)
def test_images_are_refused_by_name(read, record):
    with pytest.raises(AiosError, match=r"a\.jsonl, line 2: .*image"):
        read(chat("a", "b"), record)


def test_fields_that_templates_use_are_passed_on(read):
    kept = {"role": "assistant", "content": "b", "reasoning_content": "hm", "name": "x", "weight": 0}
    plain = {"role": "assistant", "content": "c"}
    assert read({"messages": [{**kept, "thinking": None, "sent": 5}, {**plain, "weight": 1}]}) == [
        Conversation([kept, plain])
    ]


FUNCTIONS = [
    {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
    {"name": "add", "parameters": {"type": "object", "properties": {"x": {"type": "number"}}}},
    {"name": "time"},
]
ARGUMENTS = [{"city": "Zürich"}, {"x": 1.5}, {}]


def calling(function, arguments, content=""):
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    assistant = {"role": "assistant", "content": content, "tool_calls": [call]}
    messages = [*turns(("user", "a")), assistant, *turns(("tool", '{"ok": true}'))]
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


def test_tool_calls_are_the_same_however_they_are_stored(tmp_path):
    cases = list(zip(FUNCTIONS, ARGUMENTS, strict=True))
    objects = [calling(*case) for case in cases]
    openai = [
        calling(function, json.dumps(arguments) if arguments else "", None) for function, arguments in cases
    ]
    sharegpt = [
        {
            "conversations": turns(
                ("human", "a"),
                ("function_call", json.dumps({"name": function["name"], "arguments": arguments})),
                ("observation", {"ok": True}),
                keys=("from", "value"),
            ),
            "tools": json.dumps([function]),
        }
        for function, arguments in cases
    ]
    for name, records in {"objects": objects, "openai": openai, "sharegpt": sharegpt}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", records)
    pq.write_table(pa.Table.from_pylist(objects), tmp_path / "padded.parquet")
    with (tmp_path / "cells.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages", "tools"], *(map(json.dumps, r.values()) for r in openai)])
    for path in tmp_path.iterdir():
        # As JSON, because templates print these, and so the order of keys matters.
        assert json.dumps(samples(path)) == json.dumps([Conversation(**record) for record in objects]), path


def test_arguments_past_the_nesting_limit_are_refused(read):
    with pytest.raises(AiosError, match=r"line 1: .*100 levels"):
        read(calling(FUNCTIONS[0], '{"a":' * 120 + "1" + "}" * 120))


def test_a_caption_does_not_lose_its_image_silently(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"image_url": "a", "text": "news"}, {"image": "a", "text": "a cat"}]
    )
    with pytest.raises(AiosError, match=r"line 2: .* the column 'image'"):
        samples(path)
    assert samples(path, columns={"text": "text"}) == ["news", "a cat"]


WRAPPED = {"version": 1, "data": [chat("a", "b"), chat("c", "d")]}


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(WRAPPED),
        json.dumps(WRAPPED, indent=2),
        '{"version": 1, "data": [\n{"text": "a"},\n{"text": "b"}\n]}',
        '{"data": [{"ask": "a", "reply": "b"}]}',
    ],
    ids=["compact", "indented", "a record a line", "unknown columns"],
)
def test_wrapped_records_are_named_as_the_cause(tmp_path, content, blocks):
    write(tmp_path / "a.json", content)
    with pytest.raises(AiosError, match=r"(?s)a\.json.*'data'.*" + re.escape("""jq -c '.["data"][]'""")):
        samples(tmp_path, blocks=blocks)


def test_a_table_that_pandas_saved_by_column_is_named(read):
    [bad] = read({"question": {"0": "a"}, "answer": {"0": "b"}})
    assert "orient='records'" in bad.detail


def test_turns_stored_as_an_object_of_lists(read):
    good, uneven = read(
        *({"conversations": {"from": ["human", "gpt"], "value": v}} for v in (["a", "b"], ["a"]))
    )
    assert (good, uneven.reason) == (talk("a", "b"), "wrong type")
