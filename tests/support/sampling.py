"""Chooses the cases of a matrix that `./dev test` runs. `./dev test --all` runs the rest."""

from collections import Counter

import pytest


def sampled(cases, covering, spreading):
    """Parameters for pytest, of which the default run takes enough to show all that `covering(case)` lists.

    Among the cases that show the same, it takes one whose `spreading(case)`, such as a framework, it has taken least.
    """
    cases, shown, spread, taken = list(cases), set(), Counter(), set()
    for feature in (feature for case in cases for feature in covering(case)):
        if feature not in shown:
            chosen = min(
                (case for case in cases if feature in covering(case)), key=lambda case: spread[spreading(case)]
            )
            shown.update(covering(chosen))
            spread[spreading(chosen)] += 1
            taken.add(chosen)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in taken else pytest.mark.slow)
        for case in cases
    ]
