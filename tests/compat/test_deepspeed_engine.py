import argparse
import contextlib
import io
import json
import logging
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

import sennit.compat.deepspeed as deepspeed
from deepspeed_models import DETERMINED, EXPERTS, HIDDEN, Net, batch, load, mlp, rank, train, whole_name, whole_state
from harness import on_ranks
from sennit.compat.deepspeed.config import Config
from sennit.compat.deepspeed.optimizers import make_loss_scale, make_optimizer, make_scheduler
from sennit.errors import ModelError, OptionError

SGD = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}
FP16 = {"enabled": True, "initial_scale_power": 8}
MICRO = {"train_micro_batch_size_per_gpu": 16}


def config(stage=0, **more):
    return MICRO | {"optimizer": SGD, "zero_optimization": {"stage": stage}} | more


def start(model, settings, **more):
    return deepspeed.initialize(model=model, config=settings, **more)[0]


def one_process(state, steps, accumulate=1, clip=1.0, **options):
    """The same training with all experts and every rank's batches, and no engine."""
    model = load(Net(ep=(1, 1), **options), state)
    optimizer, ranks = torch.optim.SGD(model.parameters(), **SGD["params"]), dist.get_world_size()
    for step in range(steps):
        optimizer.zero_grad()
        for micro in range(step * accumulate, (step + 1) * accumulate):
            sum(model(*batch(micro, each)) / ranks / accumulate for each in range(ranks)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict()


def train_in_fp16(experts, ep, residual):
    options = {"experts": experts, "use_residual": residual, "k": 2, "drop_tokens": False, **DETERMINED}
    state = whole_state(**options)
    expected = one_process(state, 2, **options)
    for stage in (0, 1, 2):
        model = load(Net(ep=ep, **options), state)
        groups = {"params": model.parameters(), "name": "all"}
        groups = deepspeed.split_params_into_different_moe_groups_for_optimizer(groups) if stage else [groups]
        own = torch.optim.SGD(groups, **SGD["params"]) if stage != 1 else None
        engine, optimizer, loader, scheduler = deepspeed.initialize(
            config=config(stage, fp16=FP16), model=model, optimizer=own, model_parameters=None if own else groups
        )
        assert engine.module is model and engine.device.type == "cpu" and loader is scheduler is None
        assert own in (optimizer, None)
        train(engine, range(2))
        for name, value in model.state_dict().items():
            whole = whole_name(model, name)
            assert value.dtype == torch.float16
            # Against the distance moved, so that a gradient summed over the wrong ranks shows.
            error, moved = (value - expected[whole]).norm(), (expected[whole] - state[whole]).norm()
            assert error <= 0.05 * moved + 2**-11 * expected[whole].norm(), (stage, name)


@pytest.mark.parametrize(
    ("ranks", "experts", "ep"), [(2, (4, 4), (1, 1)), (4, (4, 4), (2, 2)), (4, (4, 4), (4, 4)), (4, (2, 4), (2, 4))]
)
@pytest.mark.sweep(4)
def test_fp16_follows_one_process_under_each_stage(ranks, experts, ep):
    on_ranks(train_with_and_without_residual, ranks, experts, ep)


def train_with_and_without_residual(experts, ep):
    for residual in (False, True):
        train_in_fp16(experts, ep, residual)


def compare_two_engines():
    for stage in (0, 1, 2):
        models = [load(Net(ep=(ep, ep), **DETERMINED), whole_state()) for ep in (1, 2)]
        earlier = dict(models[1].named_parameters())
        engines = [start(model, config(stage)) for model in models]
        assert deepspeed.safe_get_full_grad(next(engines[0].parameters())) is None
        for engine in engines:
            engine.backward(engine(*batch(0, rank())))
        plain = load(Net(**DETERMINED), whole_state())
        sum(plain(*batch(0, each)) / 2 for each in range(2)).backward()
        whole = {name: deepspeed.safe_get_full_grad(value) for name, value in models[0].named_parameters()}
        torch.testing.assert_close(whole, {name: value.grad for name, value in plain.named_parameters()})
        for name, parameter in models[1].named_parameters():
            for held in (parameter, earlier[name]):
                assert deepspeed.is_moe_param(held) == (EXPERTS in name)
                gradient = deepspeed.safe_get_full_grad(held)
                if EXPERTS in name:
                    torch.testing.assert_close(gradient, whole[whole_name(models[1], name)], rtol=1e-4, atol=0)


def test_expert_gradients_agree_at_ep_1_and_2_with_both_engines_alive():
    on_ranks(compare_two_engines, 2)


def accumulate_after_loading():
    state = whole_state()
    expected = one_process(state, 2, accumulate=2, clip=0.2, **DETERMINED)
    for stage in (0, 1, 2, 3):
        model = Net(ep=(1, 2), **DETERMINED)
        model.sparse[1].set_deepspeed_parallelism()
        earlier = dict(model.named_parameters())
        engine = start(
            load(model, state) if stage == 3 else model, config(stage, train_batch_size=64, gradient_clipping=0.2)
        )
        if stage < 3:
            load(model, state)
        for step in range(4):
            assert engine.is_gradient_accumulation_boundary() == (step % 2 == 1)
            engine.backward((model if stage == 1 else engine)(*batch(step, rank())))
            if rank() == 0 and stage < 3:
                assert all(type(value) is torch.Tensor for value in model.state_dict().values())
            engine.step()
        assert (engine.global_steps, engine.global_samples) == (2, 128)
        own = {name: expected[whole_name(model, name)] for name in earlier}
        if stage == 3:
            torch.testing.assert_close(engine(*batch(9, 0)), load(Net(**DETERMINED), expected)(*batch(9, 0)))
            continue
        torch.testing.assert_close(dict(model.state_dict()), own)
        torch.testing.assert_close(earlier, own)
        with pytest.raises(ModelError, match="dense.0.weight as it was before initialize"):
            earlier["dense.0.weight"].sum().backward()


def test_accumulation_clipping_and_state_dicts_equal_one_process():
    on_ranks(accumulate_after_loading, 2)


def overflow_and_load_in_low_precision():
    schedule = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}
    fp16 = {"enabled": True, "initial_scale_power": 8}
    for precision in ({"fp16": fp16}, {"bf16": {"enabled": True}}):
        # A load keeps a master weight's digits if it rounds to the loaded value, which random ones now and then do.
        torch.manual_seed(0)
        models = [Net(ep=(1, 2), **DETERMINED) for _ in range(2)]
        rounded = {name: value.bfloat16().half().float() for name, value in whole_state().items()}
        settings = config(2, scheduler=schedule, **precision)
        before, after = start(load(models[0], rounded), settings), start(models[1], settings)
        load(after.module, rounded)
        after.backward(after(*batch(0, rank())) * (torch.inf if rank() else 1))
        after.step()
        assert (after.skipped_steps, after.get_lr()) == (1, [0.1])
        assert train(before, range(3)) == train(after, range(3))
        assert after.get_lr() == [0.0125]


def test_an_overflow_skips_the_step_and_loading_reaches_the_master_weights():
    on_ranks(overflow_and_load_in_low_precision, 2)


def start_from_a_file(path, log):
    logging.getLogger("sennit").addHandler(logging.FileHandler(log))
    args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepspeed_config", str(path)])
    engine, _, loader, _ = deepspeed.initialize(args, Net(), training_data=TensorDataset(torch.arange(8)))
    with pytest.raises(OptionError, match="needs an optimizer"):
        engine.backward(engine(*batch(0, 0)))
    return [rows.tolist() for (rows,) in loader]


def test_a_config_file_a_loader_and_one_warning(tmp_path):
    settings = {"train_batch_size": 4, "wall_clock_breakdown": True, "zero_optimization": {"overlap_comm": True}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    rows = torch.tensor(on_ranks(start_from_a_file, 2, tmp_path / "config.json", tmp_path / "log"))
    assert rows.shape == (2, 2, 2) and sorted(rows.flatten().tolist()) == list(range(8))
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert "wall_clock_breakdown, zero_optimization.overlap_comm" in line


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no batch size"),
        (MICRO | {"train_batch_size": 24}, "train_batch_size=24"),
        (MICRO | {"train_batch_size": 32, "gradient_accumulation_steps": 4}, "do not fit"),
        ({"train_batch_size": "auto"}, "auto"),
        (MICRO | {"amp": {"enabled": True}}, "amp="),
        (MICRO | {"gradient_cliping": 0}, "gradient_cliping"),
        (MICRO | {"managed_gradient_accumulation": False}, "managed_gradient_accumulation"),
        (MICRO | {"zero_optimization": {"zero_quantized_gradients": True}}, "zero_quantized_gradients"),
        (MICRO | {"zero_optimization": {"stage": 4}}, "stage=4"),
        (MICRO | {"fp16": FP16, "bf16": {"enabled": True}}, "both"),
        (MICRO | {"optimizer": {"type": "OneBitAdam"}}, "OneBitAdam"),
        (MICRO | {"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "max_grad_norm"),
        (config(scheduler={"type": "OneCycle"}), "OneCycle"),
        ("missing.json", "missing.json cannot be read"),
    ],
)
def test_a_bad_config_is_refused_by_name(settings, message):
    with pytest.raises(OptionError, match=message):
        start(Net(), settings)


def test_optimizer_schedule_and_loss_scale_have_deepspeeds_defaults():
    warmup = {"warmup_max_lr": 1.0, "warmup_num_steps": 2, "warmup_type": "linear", "total_num_steps": 4}
    scheduler = {"type": "WarmupDecayLR", "params": warmup}
    fp16 = {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 2}
    settings = Config.read(config(optimizer={"type": "Adam"}, scheduler=scheduler, fp16=fp16), 1)
    optimizer = make_optimizer(settings, Net().parameters())
    assert type(optimizer) is torch.optim.AdamW and optimizer.defaults["weight_decay"] == 0
    schedule, scale, rates, scales = make_scheduler(settings, optimizer), make_loss_scale(settings), [], []
    for overflowed in (True, True, False, False, False, True):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
        scale.adapt(overflowed)
        scales.append(scale.value)
    assert rates == [0, 0, 0.5, 1, 0.5, 0] and scales == [8, 4, 4, 4, 8, 8]


def test_experts_get_groups_of_their_own():
    model = Net(experts=(2, 4), ep=(1, 2))
    dense, *sparse = deepspeed.split_params_into_different_moe_groups_for_optimizer(
        {"params": model.parameters(), "name": "all", "lr": 0.5}, max_group_size=212
    )
    assert len(dense["params"]) == 6 and not any(map(deepspeed.is_moe_param, dense["params"]))
    described = [(group["name"], group["moe"], group["lr"], len(group["params"])) for group in sparse]
    assert described == [("ep_size_1", True, 0.5, 4)] * 2 + [("ep_size_2", True, 0.5, 4)] * 2


def train_one_layer_as_the_model():
    expert, hidden = mlp(), batch(0, rank())[0]
    layer = deepspeed.MoE(HIDDEN, expert, 2, ep_size=2, use_residual=True, drop_tokens=False)
    engine = start(layer, config(2, optimizer={"type": "Adam", "params": {"lr": 0.02}}, fp16=FP16))
    losses = []
    for _ in range(8):
        with torch.no_grad():
            losses.append(engine.eval()(hidden)[0].float().square().mean())
        output = engine.train().to(engine.device)(hidden)[0]
        output *= 2
        engine.backward(output.float().square().mean())
        engine.step()
    assert losses[-1] < losses[0] / 2 and engine.skipped_steps == 0 and engine.num_experts == 2


def test_a_layer_can_be_the_whole_model_and_be_evaluated_between_steps():
    on_ranks(train_one_layer_as_the_model, 2)


def run_the_example():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "moved_from_deepspeed.py"), run_name="__main__")
    return [float(line.split()[1].removeprefix("loss=")) for line in output.getvalue().splitlines()]


def test_the_moved_script_learns():
    losses, silent = on_ranks(run_the_example, 2)
    assert len(losses) == 6 and losses[-1] < 0.6 * losses[0] and not silent


def resume_with_another_ep_size(folder):
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_max_lr": 0.1}}
    first = start(load(Net(ep=(2, 2), **DETERMINED), whole_state(**DETERMINED)), config(1, scheduler=schedule))
    second = start(Net(ep=(1, 4), **DETERMINED), config(2, scheduler=schedule))
    assert second.load_checkpoint(folder) == (None, None)
    train(first, range(2))
    first.save_checkpoint(folder, client_state={"epoch": 3})
    assert second.load_checkpoint(folder) == (str(folder / "global_step2"), {"epoch": 3})
    assert second.global_steps == 2
    assert train(second, range(2, 5)) == pytest.approx(train(first, range(2, 5)), rel=1e-5)
    assert second.get_lr() == first.get_lr()


def test_a_checkpoint_loads_with_another_ep_size_and_stage(tmp_path):
    on_ranks(resume_with_another_ep_size, 4, tmp_path)
