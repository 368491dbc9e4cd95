import os
import signal
import time

import jax
import jax.numpy as jnp

from numfmt.autotune import trials, tuning
from numfmt.autotune.sweeps import PROOF, verdict
from numfmt.autotune.trials import Outcome, Trial, run_trials, save_problem
from numfmt.bench.timing import Timing
from numfmt.ops.gpu import cards, tuning_record
from pallas_kernels.weight_only.config import Config
from tests.support import normal


def dense(x, w):
    return x @ w


def wrong_with_two_rows(x, w):
    return x @ w * len(x)


def not_a_number(x, w):
    return (x @ w).at[0, 0].set(jnp.nan)


def crash(x, w):
    os._exit(1)


def refuse(x, w):
    raise ValueError("too much shared memory")


def hang(x, w):
    return jax.pure_callback(lambda _: time.sleep(600), x @ w, x)


def test_each_kind_of_failure_costs_only_its_own_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "RUN_SECONDS", 4)
    xs, w = [normal(1, 8), normal(2, 8)], normal(8, 4)
    problem = save_problem(tmp_path / "problem", xs, w, [x @ w for x in xs])
    functions = [crash, dense, hang, wrong_with_two_rows, refuse, not_a_number]
    tried = [Trial(f, problem, 1e-5, calls=2) for f in functions]
    tried.append(Trial(dense, problem, 1e-5, calls=1, identical_to=wrong_with_two_rows))
    *outcomes, differs = run_trials(tried, rounds=2)
    assert "not bit-identical" in differs.failure
    crashed, right, hung, wrong, refused, nan = (outcome.failure for outcome in outcomes)
    assert (crashed, right, hung) == ("while compiling: crashed", None, "while running: timed out")
    assert wrong.startswith("wrong result") and nan == "wrong result: off by nan"
    assert refused == "while compiling: ValueError: too much shared memory"
    assert [bool(timing) for timing in outcomes[1].timings] == [True, True]
    assert [bool(timing) for timing in outcomes[3].timings] == [True, False]


def test_only_a_right_and_faster_setting_is_enabled():
    def took(*microseconds):
        return Outcome([us and Timing.of([us / 1e6]) for us in microseconds], None)

    outcomes = {
        None: took(10, 10, 10),
        Config(1): took(8, 12, None),
        Config(2): took(5, None, None),
        Config(4): Outcome((), "while running: crashed"),
    }
    faster, slower, wrong = (verdict(outcomes, index) for index in range(3))
    assert (faster["enabled"], faster["config"]["warpgroups"], faster["kernel_us"]) == (True, 2, 5)
    assert (slower["enabled"], slower["config"]["warpgroups"]) == (False, 1)
    assert (wrong["enabled"], wrong["config"]) == (False, None)
    assert "crashed" in faster["failures"][0]
    assert not verdict(outcomes | {PROOF: Outcome([None], "wrong result")}, 0)["enabled"]


def exhausted(x, w):
    raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1GiB")


def killed(x, w):
    os.kill(os.getpid(), signal.SIGKILL)


def test_lack_of_memory_is_no_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "children_at_once", lambda: 2)
    problem = save_problem(tmp_path / "problem", [normal(1, 8)], normal(8, 4), [0])
    tried, groups, in_turns = (
        [Trial(f, problem, 0, 1) for f in (exhausted, killed)],
        [],
        trials._in_turns,
    )
    monkeypatch.setattr(trials, "_in_turns", lambda *a: groups.append(len(a[0])) or in_turns(*a))
    outcomes = run_trials(tried, rounds=1)
    assert groups == [2, 1, 1] and all(outcome.lacked_memory for outcome in outcomes)

    def case(rows, outcome):
        found = verdict({None: Outcome([Timing.of([2])], None), Config(): outcome}, 0)
        return {"kernel": "int4", "rows": rows, "inputs": 64, "outputs": 64} | found

    earlier = case(1, Outcome([Timing.of([1])], None))
    tuning.saved([earlier], [])
    record = tuning.saved([case(1, outcomes[0]), case(16, outcomes[1])], [])
    assert tuning_record.load()["cases"] == [earlier] and earlier["enabled"]
    assert len(record["failures"]) == 2 and "ran out of memory" in record["failures"][0]


def test_a_card_that_admits_no_child_is_tuned_in_this_process(tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "can_be_shared", lambda _: False)
    monkeypatch.setattr(trials, "Child", None)
    x, w = normal(1, 8), normal(8, 4)
    problem = save_problem(tmp_path / "problem", [x], w, [x @ w])
    right, refused = run_trials([Trial(f, problem, 1e-5, 1) for f in (dense, refuse)], rounds=1)
    assert right.timings[0] and "too much shared memory" in refused.failure
