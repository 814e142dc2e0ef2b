import json
import math
import random

import pytest

from rlrun.store.json_text import indented, pieces

SCALARS = [None, True, False, 0, -1, 10**30, 1e-6, -0.0, math.inf, math.nan, "", 'a,\n "b": [', "日本\udc80"]


def any_value(rng, depth):
    kind = rng.choice([None, list, tuple, dict]) if depth else None
    if kind is None:
        return rng.choice(SCALARS)
    items = [any_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {rng.choice(SCALARS): item for item in items} if kind is dict else kind(items)


def test_the_text_is_the_standard_librarys(samples):
    rng = random.Random(0)
    for value in (any_value(rng, 4) for _ in range(samples(500, 20_000))):
        assert indented(value) == "".join(pieces(value)) == json.dumps(value, indent=1)


@pytest.mark.parametrize("runs", [[], [{"id": 1}], [{"args": ["a"]}, [], 2]])
def test_an_iterator_is_written_as_a_list(runs):
    assert "".join(pieces({"runs": iter(runs), "n": 1})) == json.dumps({"runs": runs, "n": 1}, indent=1)
