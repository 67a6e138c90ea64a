"""The worked example in the package's docstring shows what the code really gives."""

import doctest

from aios_ray.tokenization import masking


def test_the_worked_example_is_current():
    failed, attempted = doctest.testmod(masking, verbose=False)
    assert attempted > 0
    assert failed == 0
