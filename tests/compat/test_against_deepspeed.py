"""The adapter beside the real DeepSpeed, which `make test-deepspeed` installs."""

import inspect
import itertools
import os
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

import sennit.compat.deepspeed as ours
from deepspeed_models import DETERMINED, Net, load, train, whole_state
from harness import on_ranks
from sennit.compat.deepspeed import optimizers
from sennit.compat.deepspeed.config import Config

pytestmark = pytest.mark.deepspeed


def real(module=""):
    return import_module(f"deepspeed.{module}".rstrip("."))


@pytest.mark.parametrize("drop_tokens", [True, False])
@pytest.mark.parametrize("gate", ["top1", "top1 of some", "top2", "probs", "position"])
def test_the_gates_give_the_same_results_and_gradients(gate, drop_tokens):
    cases = itertools.product([(4, 4), (10, 3), (37, 8), (60, 6)], [0.3, 1.0, 1.1, 5.0], [0, 4], [1, 2, 3])
    for seed, (shape, factor, least, k) in enumerate(cases):
        torch.manual_seed(seed)
        logits, options = torch.randn(shape) * 2, {"capacity_factor": factor, "min_capacity": least}
        if gate.startswith("top1"):
            name, options["use_rts"] = "top1gating", False
            options["used_token"] = (torch.arange(shape[0]) % 3 > 0).long() if "some" in gate else None
        elif gate == "top2":
            name, options["top2_2nd_expert_sampling"] = "top2gating", False
        else:
            name, options["k"], options["drop_policy"] = "topkgating", k, gate
        inputs = [logits.clone().requires_grad_() for _ in range(2)]
        mine, theirs = (
            getattr(module, name)(leaf, drop_tokens=drop_tokens, **options)
            for module, leaf in zip((ours, real("moe.sharded_moe")), inputs, strict=True)
        )
        if name == "top1gating" and theirs[2].sum() < theirs[3].sum():
            # Which tokens a full expert keeps is up to how torch.topk breaks ties.
            torch.testing.assert_close(
                (mine[0], mine[2].sum(dim=0), mine[3]), (theirs[0], theirs[2].sum(dim=0), theirs[3])
            )
            continue
        torch.testing.assert_close(mine, theirs)
        direction = torch.randn_like(mine[1])
        for aux_loss, weights, *_ in (mine, theirs):
            (aux_loss + (weights * direction).sum()).backward()
        torch.testing.assert_close(*(leaf.grad for leaf in inputs))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("", "initialize"),
        ("", "init_distributed"),
        ("moe.layer", "MoE"),
        *(("moe.sharded_moe", f"top{k}gating") for k in "12k"),
        ("moe.utils", "split_params_into_different_moe_groups_for_optimizer"),
        ("moe.utils", "is_moe_param"),
        ("utils", "safe_get_full_grad"),
    ],
)
def test_the_signatures_are_the_same(module, name):
    def described(source):
        parameters = inspect.signature(getattr(source, name)).parameters
        return [(key, key == "timeout" or each.default) for key, each in parameters.items() if key != "sparse_routes"]

    assert described(import_module(f"{ours.__name__}.{module}".rstrip("."))) == described(real(module))


@pytest.mark.parametrize("warmup_type", ["log", "linear"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.01}),
        ("WarmupDecayLR", {"total_num_steps": 12}),
        ("WarmupCosineLR", {"total_num_steps": 12, "warmup_min_ratio": 0.1}),
    ],
)
def test_the_schedules_are_the_same(name, settings, warmup_type):
    def rates(module):
        optimizer = torch.optim.SGD(Net().parameters(), lr=0.3)
        schedule = getattr(module, name)(optimizer, warmup_num_steps=5, warmup_type=warmup_type, **settings)
        for _ in range(16):
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            schedule.step()

    assert list(rates(optimizers)) == pytest.approx(list(rates(real("runtime.lr_schedules"))))


def join():
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    # Otherwise DeepSpeed compiles its own collectives.
    real("comm.torch").build_shm_op = lambda: None
    real().init_distributed("gloo")


def follow_the_loss_scale():
    join()
    for hysteresis, consecutive in itertools.product((1, 2, 3), (False, True)):
        fp16 = {"loss_scale_window": 3, "hysteresis": hysteresis, "consecutive_hysteresis": consecutive}
        mine = optimizers.make_loss_scale(Config.read({"train_batch_size": 1, "fp16": fp16}, 1))
        theirs = real("runtime.fp16.loss_scaler").DynamicLossScaler(
            init_scale=2**16,
            scale_window=3,
            min_scale=1,
            delayed_shift=hysteresis,
            consecutive_hysteresis=consecutive,
            raise_error_at_min_scale=False,
        )
        for overflowed in (torch.rand(100, generator=torch.Generator().manual_seed(0)) < 0.2).tolist():
            mine.adapt(overflowed)
            theirs.update_scale(overflowed)
            assert mine.value == theirs.cur_scale


def test_the_loss_scale_is_the_same():
    on_ranks(follow_the_loss_scale, 1)


ADAM = {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1, "torch_adam": True}}
WARMUP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}}
# SGD shows a gradient of the wrong size, which Adam hides.
SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.2, "momentum": 0.9}}, "zero_allow_untested_optimizer": True}
RUNS = [
    (0, 1, {"k": 1, "drop_tokens": False}, SGD | {"gradient_clipping": 0}),
    (0, 2, {"k": 2}, SGD | {"gradient_clipping": 0}),
    (1, 2, {"k": 2, "use_residual": True}, {"optimizer": ADAM, "scheduler": WARMUP}),
    (2, 2, {"k": 3, "capacity_factor": 0.8}, SGD | {"gradient_accumulation_steps": 2}),
    (2, 1, {"k": 2}, SGD | {"gradient_clipping": 0.3}),
]


def train_both():
    join()
    results = []
    for stage, ep, options, settings in RUNS:
        config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": stage}} | settings
        results.append([])
        for library, layer, utils in ((ours, ours.MoE, ours), (real(), real("moe.layer").MoE, real("moe.utils"))):
            model = load(Net(ep=(ep, ep), layer=layer, **options, **DETERMINED), whole_state(**options))
            group = {"params": list(model.parameters()), "name": "all"}
            groups = utils.split_params_into_different_moe_groups_for_optimizer(group)
            engine = library.initialize(model=model, model_parameters=groups, config=config)[0]
            results[-1].append(train(engine, range(20 * engine.gradient_accumulation_steps())))
    return results


def test_losses_follow_deepspeeds_for_20_steps():
    for results in on_ranks(train_both, 2, timeout=300):
        for run, (mine, theirs) in zip(RUNS, results, strict=True):
            assert mine == pytest.approx(theirs, rel=2e-4), run
