from functools import cache

import pytest

from rlrun.plan import planner


@pytest.fixture
def presets_are_read_once(monkeypatch):
    """As in a sweep: reading them is most of a plan's time."""
    for name in ("open_catalog", "Composer"):
        monkeypatch.setattr(planner, name, cache(getattr(planner, name)))
