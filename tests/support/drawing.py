"""Hypothesis, seeded and quick."""

from hypothesis import HealthCheck, Phase, settings


def drawn(count):
    checks = list(HealthCheck)
    return settings(
        derandomize=True, max_examples=count, database=None, deadline=None,
        suppress_health_check=checks, phases=[Phase.generate],
    )  # fmt: skip
