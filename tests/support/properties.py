"""Settings for property tests that follow the profiles of conftest.py."""

from hypothesis import settings


def examples(count, **others):
    """Settings for `count` examples in the seeded run, and proportionally more in a run that explores."""
    scale = settings().max_examples / settings.get_profile("default").max_examples
    return settings(max_examples=round(count * scale), **others)
