"""Write docs/templates.md: our labels beside transformers' own mask, on every stock template.

Run it from the repository's root, with the development packages: python -m scripts.template_table
"""

from collections import Counter
from importlib.metadata import version
from pathlib import Path

from transformers.utils import logging
from transformers.utils.chat_template_utils import render_jinja_template

from aios_ray.sources.samples import Bad
from tests.tokenization.made import labelled, labeller
from tests.tokenization.masking import planted

PAGE = Path(__file__).parent.parent / "docs" / "templates.md"

INTRODUCTION = """\
# Labels on the stock templates

`python -m scripts.template_table` writes this page, here with trl {trl} and transformers {transformers}.

Each of the {templates} text templates that the `trl` package ships is run, unmodified, on {cases}
model-written conversations: one and several turns, system turns, reasoning, tool calls, empty and
white-space-edged content, and turns that quote an answer or a header. Words are planted in every turn. A
mask is *right* if it covers every answer's words and nobody else's. A conversation that the template itself
refuses is not counted. [Labels](labels.md) has the rule, and the tests also check where each turn begins
and ends.

| | templates with every conversation right |
| --- | --- |
| aios-ray | {ours} |
| transformers' `return_assistant_tokens_mask` | {theirs} |

transformers' mask needs `{{% generation %}}` tags, and is all zero on the {zero} templates that lack them.

| template | conversations rendered | aios-ray | transformers |
| --- | --- | --- | --- |
"""


def their_mask(template: str, messages: list[dict], tools: list[dict] | None) -> tuple[str, list[bool]]:
    [text], [spans] = render_jinja_template(
        [messages], tools, None, template, return_assistant_tokens_mask=True, **planted.SPECIAL_TOKENS
    )
    trained = [False] * len(text)
    for start, end in spans:
        trained[start:end] = [True] * len(trained[start:end])
    return text, trained


def scores(template: str) -> Counter[str]:
    score: Counter[str] = Counter()
    for case, messages in planted.cases(planted.header_of(template)).items():
        tools, taken = planted.tools_of(case), labeller(template).finder.template.as_taken(messages)
        if planted.rendered(template, taken, tools) is None:
            continue
        ours, theirs = labelled(template, messages, tools), their_mask(template, taken, tools)
        score["rendered"] += 1
        score["ours"] += not isinstance(ours, Bad) and not planted.faults(*ours)
        score["theirs"] += not planted.faults(*theirs)
        score["not zero"] += any(theirs[1])
    assert score["rendered"], "a template that renders nothing would count as right"
    return score


def line(name: str, score: Counter[str]) -> str:
    def verdict(right: int) -> str:
        return "all right" if right == score["rendered"] else f"{right} right"

    theirs = verdict(score["theirs"]) if score["not zero"] else "all zero"
    return f"| `{name}` | {score['rendered']} | {verdict(score['ours'])} | {theirs} |\n"


def main() -> None:
    logging.set_verbosity_error()
    table = {name: scores(template) for name, template in planted.stock_templates().items()}
    introduction = INTRODUCTION.format(
        trl=version("trl"),
        transformers=version("transformers"),
        templates=len(table),
        cases=len(planted.cases()),
        ours=sum(score["ours"] == score["rendered"] for score in table.values()),
        theirs=sum(score["theirs"] == score["rendered"] for score in table.values()),
        zero=sum(not score["not zero"] for score in table.values()),
    )
    PAGE.write_text(introduction + "".join(line(*row) for row in table.items()), encoding="utf-8")


if __name__ == "__main__":
    main()
