"""Every stock template, held to transformers for its text and to the planted words for its labels."""

import random
import re

import pytest

from aios_ray.job import Source
from aios_ray.sources import PieceReader, list_pieces, reader_options
from aios_ray.sources.samples import Bad, Conversation
from aios_ray.tokenization.tokenized import REFUSED, Flag
from scripts import template_table
from tests.support import shared
from tests.tokenization.made import labelled, labeller
from tests.tokenization.masking import planted
from tests.tokenization.masking.planted import Planter, faults, rendered, shown, stock_templates

TEMPLATES = stock_templates()
each_template = pytest.mark.parametrize("name", TEMPLATES)


def checked(template, messages, tools=None):
    """The labels, once they are known to be right. None if the template refuses, here as in transformers."""
    result = labelled(template, messages, tools)
    expected = rendered(template, labeller(template).finder.template.as_taken(messages), tools)
    if expected is None:
        assert result.reason == REFUSED
        return None
    assert not isinstance(result, Bad), (result, expected)
    assert result[0] == expected
    assert not faults(*result), shown(*result)
    return result


def test_there_are_104():
    assert len(TEMPLATES) == 104


@each_template
def test_the_answers_and_nothing_else_are_trained(name):
    template = TEMPLATES[name]
    cases = planted.cases(planted.header_of(template))
    kept = {case for case, messages in cases.items() if checked(template, messages, planted.tools_of(case))}
    assert kept >= {"one turn", "several turns", "think on one line", "user quotes a header", "markup"}


@each_template
def test_a_turn_is_what_the_model_would_generate_after_its_prompt(name):
    template, p = TEMPLATES[name], Planter()
    question, answer, follow_up = p.user(), p.answer(), p.user()
    text, trained = labelled(template, [question, answer])
    prompt = rendered(template, [question], prompt=True)
    first, end = trained.index(True), len(text) - trained[::-1].index(True)
    assert all(trained[first:end])
    # A prompt may go on with something that this answer does not begin with, such as `<think>`.
    assert first == len(prompt) if text.startswith(prompt) else prompt.startswith(text[:first])
    assert "assistant" not in text[first:end].lower().replace("</assistant>", "")
    assert end == len(text) or prompt.endswith(text[end:])

    text, trained = labelled(template, [question, answer, follow_up, p.answer()])
    after = text.index(answer["content"]) + len(answer["content"])
    end = trained.index(False, after)
    closer, next_header = text[after:end], text[end : text.index(follow_up["content"])]
    assert bool(closer.strip()) != name.startswith("glm")  # Those write no end marker.
    assert not re.search(r"user|inst\b", closer, re.IGNORECASE)
    assert re.search(r"user|inst\b", next_header, re.IGNORECASE)
    assert next_header.strip() in rendered(template, [question], prompt=True)


@each_template
def test_clean_data_raises_no_flag(name):
    p = Planter()
    row = labeller(TEMPLATES[name]).label(Conversation([p.user(), p.answer(), p.user(), p.answer()]))
    assert row.flags == (Flag.NO_END_MARKER if name.startswith("glm") else 0)


def random_conversation(draw, header):
    p, with_tools = Planter(), draw.random() < 0.3

    def space():
        return draw.choice(["", "", "", "", " ", "\n", "\n\n", " \n", "\x1c"])

    def said(make):
        inside = draw.choice([" and "] * 4 + [header, "\n\n", "</think>", "<think>", "</s>", '"\\'])
        return make(inside, space() + "{}" + space())

    def answer():
        thought = draw.choice(["<think>", "<think>", ""]) + space() + p.words("answer") + space() + "</think>"
        field = {draw.choice(["reasoning_content", "thinking", "reasoning"]): p.words("answer") + space()}
        return draw.choice([said(p.answer), p.answer(around=thought + space() + "{}"), p.answer() | field])

    messages = [p.system()] if draw.random() < 0.3 else []
    for _ in range(draw.randint(1, 3)):
        messages.append(said(p.user))
        while with_tools and draw.random() < 0.5:
            calls = draw.randint(1, 2)
            messages.append(p.calling(calls, **draw.choice([{}, answer()])))
            messages += [p.result() for _ in range(calls)]
        messages.append(answer())
    return messages, planted.TOOLS if with_tools else None


@each_template
def test_random_conversations(name):
    template, draw = TEMPLATES[name], random.Random(name)
    header, finder = planted.header_of(template), labeller(template).finder
    for _ in range(4):
        messages, tools = random_conversation(draw, header)
        if checked(template, messages, tools) and tools is None:
            # An outline is a shortcut, and must lead to the turns that the long way finds.
            conversation = Conversation(messages)
            located = finder.locate(conversation)
            assert located.turns == finder._gaps(False).locate(conversation, located.text).turns


@pytest.fixture(scope="module")
def glaive():
    source = Source(path=str(shared("data/as-published/glaive_toolcall_en_demo.json")))
    return [
        sample for piece in list_pieces(source) for *_, sample in PieceReader(piece, reader_options(source))
    ]


def check_published_row(template, conversation):
    """With words planted around each content the oracle applies, and without them the labels are the same."""
    p, (messages, tools) = Planter(), conversation
    kinds = ["answer" if message["role"] == "assistant" else "other" for message in messages]
    wrapped = [
        message | {"content": message["content"] and p.words(kind, message["content"])}
        for message, kind in zip(messages, kinds, strict=True)
    ]
    if result := checked(template, wrapped, tools):
        unwrapped = re.sub(r"(answer|other)\d+(from|to)", "", shown(*result))
        assert unwrapped.split() == shown(*labelled(template, messages, tools)).split()
    return bool(result)


@pytest.mark.parametrize("name", ["qwen3", "deepseekv3"])
def test_every_published_tool_row(name, glaive):
    assert [check_published_row(TEMPLATES[name], row) for row in glaive] == [True] * 300


@each_template
def test_some_published_tool_rows_on_each_template(name, glaive):
    calling = [row for row in glaive if sum("tool_calls" in message for message in row.messages) > 1]
    for row in random.Random(name).sample(calling, 1):
        check_published_row(TEMPLATES[name], row)


def test_the_table_in_the_docs_is_current():
    page = template_table.PAGE.read_text(encoding="utf-8")
    assert re.findall(r"^\| `(\w+)` \| \d+ \| all right \|", page, re.MULTILINE) == list(TEMPLATES)
    for name in ("gemma", "qwen3", "lfm2_2_5"):
        assert template_table.line(name, template_table.scores(TEMPLATES[name])) in page
