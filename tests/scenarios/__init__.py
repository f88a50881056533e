"""Small runs for the real frameworks to record. Each is built from `k`, the toolbox of support/framework.py."""

from scenarios import formats, layers, losses, optimizers  # noqa: F401 (they register themselves)
from scenarios.base import BATCH, SCENARIOS, STEPS_AFTER, STEPS_BEFORE

__all__ = ["BATCH", "SCENARIOS", "STEPS_AFTER", "STEPS_BEFORE"]
