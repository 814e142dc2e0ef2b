"""The estimate against the embedded trainer's real peak. A peak of resident memory does not depend on the load."""

import runpy
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.heavy


@pytest.mark.skipif(sys.platform != "linux", reason="other systems compress resident memory")
@pytest.mark.parametrize("shape", ["wide", pytest.param("lora", marks=pytest.mark.slow)])
def test_the_estimate_is_within_a_quarter_of_the_peak(shape, tmp_path):
    estimated, measured = runpy.run_path(str(ROOT / "benchmarks/memory.py"))["measure"](shape, tmp_path)
    assert estimated == pytest.approx(measured, rel=0.25)
