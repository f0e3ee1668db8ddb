"""`kernels="auto"`: trials in a child process choose the kernels, and every rank takes the same."""

import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reference
import sennit
from collective_order import replay
from families import ragged_batch, tiny_model
from harness import on_ranks
from parity import record, train_reference
from planted import LOADS, PlantedNorm
from sennit.bench.kernel_table import try_kernels
from sennit.bench.settings import BenchSettings
from sennit.kernels import table
from sennit.kernels.selection import child, choice
from sennit.kernels.selection.trial import Verdict, describe_difference
from sennit.model.speed import norms
from sennit.train.settings import TrainOptions
from stand_in import StandIn
from triton_cases import needs_triton

WITHOUT_TRITON = (7, 5)
LLAMA = partial(tiny_model, "llama", num_hidden_layers=1)
BATCHES = [ragged_batch(4, 9)]


@contextmanager
def with_planted(cache, planted=tuple(LOADS), **stand_in):
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)),
        mock.patch.object(norms, "RMSNorm", partial(PlantedNorm, planted=planted)),
        mock.patch.object(child, "CANDIDATE_SECONDS", 5),
        StandIn(WITHOUT_TRITON, **stand_in) as gpu,
    ):
        yield gpu


def engine_for(make_model=LLAMA, **options):
    model = make_model()
    return sennit.parallelize(model, reference.sgd(model), **options)


def norm_of(engine):
    return next(kernel for operation, kernel in engine.kernels.items() if operation.startswith("RMS norm"))


def train_with_planted(cache):
    """Rank 1 has a cache of its own, as on another machine. The second engine may start no child."""
    with with_planted(cache / str(dist.get_rank()), trials=True) as gpu:
        engine = engine_for()
        selection = engine._selection
        norm = next(each for each in selection.candidates if isinstance(each, PlantedNorm))
        verdicts = {each.name: selection.verdict(norm, each) for each in selection.candidates[norm]}
        with mock.patch.object(child, "_Child", side_effect=AssertionError):
            assert engine_for().kernels == engine.kernels
        return engine.kernels, verdicts, record(engine, BATCHES), gpu.collectives.batches


def test_candidates_that_are_wrong_crash_or_hang_are_struck_out_and_the_run_goes_on(tmp_path):
    kernels, (verdicts, _), (steps, _), collectives = zip(*on_ranks(train_with_planted, 2, tmp_path), strict=True)
    assert kernels[0] == kernels[1] and "quick" in kernels[0].values() and replay(collectives)
    assert {name: (each.outcome, each.reason) for name, each in verdicts.items() if each.outcome != "right"} == {
        "wrong in one row": ("wrong", "a pass: result 0 is off in 1 of 384 rows"),
        "wrong in backward": ("wrong", "a pass: result 2 is off in 1 of 1 rows"),
        "unsteady": ("wrong", "a pass: two runs differ"),
        "does not compile": ("failed", "ModuleNotFoundError: No module named 'no_such_compiler'"),
        "crashes": ("failed", "it crashed with SIGSEGV"),
        "hangs": ("failed", "it hung"),
    }
    reference.assert_equal_steps(steps, train_reference(LLAMA, BATCHES, {}))


def test_where_no_trial_can_start_pytorchs_operators_run_and_nothing_is_cached(tmp_path, capsys):
    with with_planted(tmp_path, trials=True), mock.patch.object(child, "COMMAND", ["sh", "-c", "echo busy >&2"]):
        assert norm_of(engine_for()) == "plain"
    assert "no trial could start: busy" in capsys.readouterr().err and not list(tmp_path.rglob("*.json"))


def timed(milliseconds):
    """Stands for the trials. A candidate with None is wrong."""

    def verdict(name):
        time = milliseconds.get(name, 9)
        return Verdict("wrong") if time is None else Verdict("right", time)

    return mock.patch.object(choice, "run_trials", lambda jobs, *_: [(job, verdict(job[1])) for job in jobs])


def test_a_resume_on_the_same_hardware_keeps_the_choice_while_it_is_right(tmp_path):
    def resumed(milliseconds):
        with timed(milliseconds):
            engine = engine_for()
            assert norm_of(engine) == "quick"
            engine.load(tmp_path / "saved")
        return norm_of(engine)

    with with_planted(tmp_path, ("slow", "quick")):
        with timed({"slow": 1}):
            engine_for().save(tmp_path / "saved")
        assert resumed({"quick": 1}) == "slow"
        assert resumed({"quick": 1, "slow": None}) == "quick"
        with mock.patch.object(torch.cuda, "get_device_name", return_value="another card"):
            assert resumed({"quick": 1}) == "quick"


def choose_on_two_kinds(cache):
    times = [{"quick": 1, "slow": 2}, {"quick": None, "slow": 2}][dist.get_rank()]
    kind = mock.patch.object(torch.cuda, "get_device_name", return_value=f"card {dist.get_rank()}")
    with with_planted(cache, ("slow", "quick")), timed(times), kind:
        return norm_of(engine_for())


def test_ranks_with_different_cards_take_what_is_right_on_all(tmp_path):
    assert on_ranks(choose_on_two_kinds, 2, tmp_path) == ["slow", "slow"]


def test_the_kernel_table_shows_every_verdict_and_the_choice(tmp_path):
    LLAMA().config.save_pretrained(tmp_path)
    settings = BenchSettings(str(tmp_path), seq_len=8, kernel_table=True)
    with pytest.raises(sennit.OptionError, match="this machine has none"):
        try_kernels(settings, TrainOptions())
    with with_planted(tmp_path, ("unsteady", "quick")), timed({"quick": 1, "unsteady": None}):
        lines = [" ".join(line.split()) for line in str(try_kernels(settings, TrainOptions())).splitlines()]
    assert {"* quick right, 1.000 ms", "unsteady wrong", "plain right, 9.000 ms"} <= set(lines)


def test_a_row_of_zeros_must_be_exact_and_nan_is_never_right():
    expected = torch.tensor([[1.0, 2.0], [0.0, 0.0]])
    assert describe_difference([expected * 1.01], [expected], 0.03) is None
    for wrong in (expected + 1e-9, expected.where(expected != 2, torch.nan)):
        assert describe_difference([wrong], [expected], 0.03) == "result 0 is off in 1 of 2 rows"


def train_after_all_trials(cache):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)), StandIn(trials=True):
        engine = engine_for(partial(tiny_model, "qwen3_moe"), ep=2)
        selection = engine._selection
        tried = {
            (str(op), each.name): selection.verdict(op, each) for op, c in selection.candidates.items() for each in c
        }
        return tried, record(engine, BATCHES)


@needs_triton
@pytest.mark.slow
def test_every_real_candidate_passes_its_trial(tmp_path):
    tried, steps = on_ranks(train_after_all_trials, 2, tmp_path, timeout=400)[0]
    assert len(tried) > 15 and not {job: verdict for job, verdict in tried.items() if verdict.outcome != "right"}
    reference.assert_equal_steps(steps, train_reference(partial(tiny_model, "qwen3_moe"), BATCHES, {}))


def test_triton_is_refused_where_it_would_not_run():
    with pytest.raises(sennit.OptionError, match="kernels='triton' needs a CUDA GPU"):
        engine_for(kernels="triton")
    with StandIn(WITHOUT_TRITON), pytest.raises(sennit.OptionError, match="capability 8.0"):
        engine_for(kernels="triton")
    with StandIn(), mock.patch.object(table, "find_spec", return_value=None):
        with pytest.raises(sennit.OptionError, match="needs Triton"):
            engine_for(kernels="triton")
        assert "triton" not in engine_for().kernels.values()
