"""The planner's choices against times measured on an H100. This needs a C++ compiler, but no CUDA."""

import numpy as np
import pytest

from tools import fit_planner


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    results = fit_planner.read_timings(fit_planner.TIMINGS)
    probe = fit_planner.build_probe(tmp_path_factory.mktemp("probe"))
    return fit_planner.Timings(probe, list(filter(fit_planner.is_held_out, results)))


def test_choices_on_problems_that_the_fit_did_not_see(held_out):
    assert len(held_out.signatures) > 1000, "too few of the timed plans are still offered: time them afresh"
    assert held_out.loss(fit_planner.constants()) < 1.04


def test_the_fit_mends_spoiled_constants(held_out):
    good = fit_planner.constants()
    spoiled = good * np.exp(np.random.default_rng(0).normal(0, 0.5, len(good)))
    assert held_out.loss(spoiled) > held_out.loss(good) + 0.02
    assert held_out.loss(fit_planner.fit(held_out, spoiled, steps=10)) < held_out.loss(good) + 0.01
