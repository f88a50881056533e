"""Each Keras scenario in each of its frameworks. Tests that take the same sample share its recordings."""

from scenarios import SCENARIOS

from support.sampling import sampled


def _shown(case):
    """Every scenario appears, a rule with or without an embedding, and every format as each framework writes it."""
    framework, name = case
    return [name.removesuffix("_embedding"), (framework, SCENARIOS[name].format)]


KERAS_CASES = sampled(
    ((framework, name) for name, scenario in SCENARIOS.items() for framework in scenario.frameworks),
    covering=_shown,
    spreading=lambda case: (case[0], case[1].endswith("_embedding")),
)
