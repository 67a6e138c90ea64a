"""From characters to tokens on each kind of tokenizer, and the fast engines against the reference."""

import subprocess
import sys
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

import aios_ray
from aios_ray.executors.executor import Executor
from aios_ray.job import load_job
from aios_ray.pipeline.prepare import prepare
from aios_ray.sources.samples import Bad, Conversation
from aios_ray.tasks import worker_environment
from aios_ray.tokenization.encoders.fast import FastEncoder
from aios_ray.tokenization.encoders.loading import load_encoders, preload_encoders
from aios_ray.tokenization.engine import Engine
from aios_ray.tokenization.templates.template import Template
from tests.support import BERT, GPT2, OLMO2, SMOLLM2, T5, chat, downloaded, write_job, write_jsonl
from tests.tokenization import made
from tests.tokenization.made import CHATML, bundle_of, rows_of
from tests.tokenization.masking.planted import stock_templates

KINDS = {
    "byte-level": made.byte_level,
    "swallowing": made.swallowing,
    "metaspace": lambda: made.like_llama2("first"),
    "prepending": lambda: made.like_llama2("even"),
    "T5": lambda: made.published(T5),
    "BERT": lambda: made.published(BERT),
}
SAID = [
    "plain words",
    "Ünïcödé ÀÉ e\u0301 ﬁ ½ İ",
    "日本語 👩\u200d👩\u200d👧 𝒜",
    "a\u200b\x00b  \t c ",
    "…\n\n1 2",
]


def conversation(*contents):
    return Conversation(chat(*contents)["messages"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fast", [True, False])
def test_the_trained_tokens_are_those_of_the_answers(kind, fast):
    tokenizer = KINDS[kind]()
    engine = Engine(bundle_of(tokenizer), "assistant", fast)
    samples = [conversation(one, other, other, one) for one in SAID for other in SAID]

    def letters(ids):
        return "".join(tokenizer.decode(ids, skip_special_tokens=False).split())

    def ids_of(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    for sample, (ids, trained) in zip(samples, rows_of(engine, samples), strict=True):
        turns = [f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in sample.messages]
        assert ids == ids_of("".join(turns))
        answers = "".join(turn.removeprefix("<|im_start|>assistant\n") for turn in turns[1::2])
        assert letters([i for i, is_trained in zip(ids, trained, strict=True) if is_trained]) == letters(
            ids_of(answers)
        )


def test_a_token_across_the_edge_of_a_turn_is_trained():
    tokenizer = made.like_llama2("first")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    [(ids, trained)] = rows_of(
        Engine(bundle_of(tokenizer, template), "assistant", True), [conversation("a", "the")]
    )
    assert [tokenizer.id_to_token(i) for i in ids[trained.index(True) :]] == ["▁the", "</s>"]


@pytest.mark.parametrize("text", ["a b", "<s>a b", "a b</s>", "<s>a b</s>"])
def test_a_text_has_one_bos_and_one_eos(text):
    tokenizer = made.byte_level()
    engine = Engine(bundle_of(tokenizer, text_bos_id=tokenizer.token_to_id("<s>")), "assistant", True)
    bad, (ids, trained), blank = rows_of(engine, [Bad("invalid JSON"), text, " "])
    assert ids == tokenizer.encode("<s>a b</s>").ids
    assert all(trained)
    assert (bad.reason, blank.reason) == ("invalid JSON", "nothing to train")


@pytest.mark.parametrize("samples", [[], [Bad("invalid JSON")]])
def test_a_shard_may_have_no_row(samples):
    assert rows_of(Engine(bundle_of(made.byte_level()), "assistant", True), samples) == samples


def test_an_answer_that_gives_no_token_is_dropped():
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    engine = Engine(bundle_of(made.published(BERT), template), "assistant", True)
    before, dropped, after = rows_of(engine, [conversation("a", b) for b in ("b", "\u200b", "b")])
    assert dropped.reason == "nothing to train"
    assert before == after


FAST_KINDS = {
    "OLMo 2": lambda: bundle_of(made.published(OLMO2), stock_templates()["qwen3"]),
    "SmolLM2": lambda: bundle_of(made.published(SMOLLM2)),
    "Qwen": lambda: bundle_of(made.like_qwen(GPT2), stock_templates()["gemma3"]),
    "Llama 3": lambda: bundle_of(made.like_llama3(GPT2), stock_templates()["llama3"]),
    **{
        f"SentencePiece, {prefixed}": lambda prefixed=prefixed: bundle_of(made.like_llama2(prefixed))
        for prefixed in ("first", "always", "never", "even")
    },
    "Gemma": lambda: bundle_of(made.like_gemma(), stock_templates()["gemma3"]),
}
HARD = [*made.MARKERS, "<think>", "</think>", *"\n\r\t \x1c\x85\xa0\u0301\u0323\u212b\u1100\u1161e'sS1▁"]
HARD += [", ", "The user", " asks and", "<0x41>"]
ANY_TEXT = st.lists(st.text(max_size=8) | st.sampled_from(HARD), max_size=8).map("".join)
SAMPLES = ANY_TEXT | st.lists(ANY_TEXT, min_size=2, max_size=4).map(lambda said: conversation(*said))


@cache
def engines(kind):
    bundle = FAST_KINDS[kind]()
    return Engine(bundle, "assistant", fast=True), Engine(bundle, "assistant", fast=False)


@pytest.mark.parametrize("kind", FAST_KINDS)
@settings(max_examples=30)
@given(samples=st.lists(SAMPLES, min_size=4, max_size=12))
def test_the_fast_engines_give_the_references_rows(kind, samples):
    fast, reference = engines(kind)
    assert rows_of(fast, samples) == rows_of(reference, samples)
    assert fast.tokenize(samples).flags.tolist() == reference.tokenize(samples).flags.tolist()
    assert (fast.state, reference.state) == ("fast", "reference")
    assert fast._fast_labeller


@pytest.mark.parametrize("kind", FAST_KINDS)
def test_ordinary_rows_do_not_fall_back(kind, monkeypatch):
    fast, _ = engines(kind)
    monkeypatch.setattr(fast._encoder, "encode", lambda *_: pytest.fail("fell back"))
    texts = ["<s>The user asks, é 日本.\n</s> and  says</s><s>", " an answer", ""]
    assert len(fast._fast_encoder.encode(texts, [[0, 3], [1], []]).lengths) == 3


def test_a_sentencepiece_whose_markers_swallow_spaces_stays_on_the_reference():
    tokenizer = made.like_llama2("always")
    tokenizer.add_special_tokens([AddedToken("<|end|>", rstrip=True)])
    assert Engine(bundle_of(tokenizer), "assistant", True).state == "reference"


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_preloaded_encoders_serve_only_the_very_same_tokenizer(kind, tmp_path, monkeypatch):
    tokenizer, path = KINDS[kind](), tmp_path / "tokenizer.json"
    tokenizer.save(str(path), pretty=False)
    preload_encoders(path)
    with monkeypatch.context() as patch:
        patch.setattr(FastEncoder, "serving", lambda _: pytest.fail("loaded again"))
        assert load_encoders(tokenizer.to_str(pretty=True).encode(), fast=True)[1]

    preload_encoders(path)
    tokenizer.add_special_tokens(["<new>"])
    for encoder in load_encoders(tokenizer.to_str(pretty=True).encode(), fast=True):
        assert encoder.encode(["<new>"], [[]]).ids.tolist() == [tokenizer.token_to_id("<new>")]


def test_preloading_starts_no_thread_that_a_fork_would_lose():
    program = f"""
import pathlib, psutil
from aios_ray.tokenization.encoders import loading
loading.preload_encoders(pathlib.Path({str(downloaded(OLMO2) / "tokenizer.json")!r}))
print(len(loading._preloaded), psutil.Process().num_threads())
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=worker_environment())
    assert output.split() == [b"1", b"1"]


def break_the_encoder(monkeypatch, trigger):
    encode = FastEncoder.encode

    def wrong(self, texts, cuts):
        encoded = encode(self, texts, cuts)
        return encoded._replace(ids=encoded.ids ^ 1) if any(trigger in text for text in texts) else encoded

    monkeypatch.setattr(FastEncoder, "encode", wrong)


def test_an_encoder_that_fails_the_probes_is_never_used(monkeypatch):
    break_the_encoder(monkeypatch, "Hello")
    assert Engine(bundle_of(made.byte_level()), "assistant", True).state == "reference"


def test_a_renderer_that_goes_wrong_is_caught(monkeypatch):
    template = CHATML.replace("m.content", "m.content | replace('rare', 'RARE')")
    monkeypatch.setattr(
        Template,
        "fast_renderer",
        lambda _: lambda messages: Template(CHATML, {}).render(Conversation(messages)),
    )
    bundle, samples = bundle_of(made.byte_level(), template), [conversation("a", "rare")] * 3
    engine = Engine(bundle, "assistant", True)
    assert rows_of(engine, samples) == rows_of(Engine(bundle, "assistant", False), samples)
    assert engine.state == "disagreed"


def test_an_encoder_that_goes_wrong_is_caught_and_the_shard_made_again(tmp_path, monkeypatch, capsys):
    write_jsonl(tmp_path / "data.jsonl", [chat(f"question {n}", "a rare answer") for n in range(250)])
    break_the_encoder(monkeypatch, "rare")
    tokenizer, rows = made.saved(tmp_path / "tokenizer"), {}
    for engine in ("reference", "auto"):
        settings = {"name_or_path": tokenizer, "engine": engine}
        job = load_job(write_job(tmp_path, tokenizer=settings, data={"sources": ["data.jsonl"]}))
        rows[engine] = list(aios_ray.open_dataset(prepare(job, Executor("direct")).dataset.key, job.storage))
    assert rows["auto"] == rows["reference"]
    assert capsys.readouterr().err.count("A fast engine differed") == 1
