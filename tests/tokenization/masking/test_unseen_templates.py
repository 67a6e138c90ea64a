"""Templates of our own come out exactly right, or are dropped."""

import pytest

from aios_ray.sources.samples import Bad
from aios_ray.tokenization.tokenized import NOTHING_TO_TRAIN, REFUSED, TURNS_NOT_FOUND
from tests.tokenization.made import labelled
from tests.tokenization.masking import planted
from tests.tokenization.masking.unseen import UNSEEN, unmarked

# These destroy the placeholders, or change the header by what the answer says.
MAY_DROP = {"cuts long answers", "counts characters", "heads reasoning differently"}


@pytest.mark.parametrize("name", UNSEEN)
def test_the_trained_text_is_what_the_template_marks(name):
    template = unmarked(UNSEEN[name])
    for case, messages in planted.cases(planted.header_of(template)).items():
        tools = planted.tools_of(case)
        truth, result = planted.rendered(UNSEEN[name], messages, tools), labelled(template, messages, tools)
        if truth is None:
            assert result == Bad(REFUSED, "Not like this."), case
            continue
        truth = truth.replace("«»", "").replace("»«", "")
        if isinstance(result, Bad):
            assert result.reason in (TURNS_NOT_FOUND, NOTHING_TO_TRAIN), case
            assert name in MAY_DROP or "«" not in truth, case
        else:
            assert planted.shown(*result) == truth, case
