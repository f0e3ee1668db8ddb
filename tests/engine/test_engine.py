"""The engine with what users bring: their own modules, losses, optimizers and mistakes."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import reference
import sennit
from families import VOCABULARY, awkward_batches, ragged_batch, tiny_config, tiny_model
from harness import on_ranks
from parity import record
from sennit.errors import DataError, LayoutError, ModelError, OptionError
from sennit.probe.optimizer import ELEMENT_WISE

RARE_TOKEN = 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.rarely, self.never = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, hidden, is_rare):
        if is_rare.any():
            hidden = hidden + is_rare[..., None] * self.rarely(hidden)
        return hidden + self.always(hidden).tanh()


class OwnModel(nn.Module):
    def __init__(self, shifts=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.shifts = shifts
        self.temperature, self.idle_scalar = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.tensor(2.0))
        self.rare_bias, self.idle = nn.Parameter(torch.randn(7)), nn.Parameter(torch.randn(2, 3))
        self.register_buffer("offset", torch.randn(7))
        self.embedding, self.head = nn.Embedding(VOCABULARY, 7), nn.Linear(7, VOCABULARY)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, input_ids, labels=None):
        hidden, is_rare = self.embedding(input_ids) + self.offset, input_ids == RARE_TOKEN
        if is_rare.any():
            hidden = hidden + is_rare[..., None] * self.rare_bias
        for block in self.blocks:
            hidden = block(hidden, is_rare)
        logits = self.head(hidden) / self.temperature
        if labels is None:
            return logits
        if self.shifts:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def own_batches():
    """The rare token is in the first row, then nowhere, then in the last row. One row has no labels."""
    batches = awkward_batches()
    batches[0]["input_ids"][0, 0] = batches[2]["input_ids"][-1, 0] = RARE_TOKEN
    batches[0]["labels"][-1] = -100
    return batches


def own_backward(model, batch):
    loss = model(batch["input_ids"], batch["labels"])
    loss.backward()
    return loss.item(), 0


def in_one_process(make_model, make_optimizer=reference.sgd, batches=None, **keywords):
    model = make_model()
    return reference.train(model, make_optimizer(model), batches or awkward_batches(), **keywords)


def with_engine(make_model, make_optimizer, batches, options):
    model = make_model()
    return record(sennit.parallelize(model, make_optimizer(model), **options), batches)


@pytest.mark.parametrize(("shifts", "micro_batch"), [(False, None), (True, 1)])
@pytest.mark.parametrize("zero", range(4))
@pytest.mark.sweep(3)
def test_own_module_with_scalar_rare_and_unused_parameters(zero, shifts, micro_batch):
    make_model, options = partial(OwnModel, shifts), {"zero": zero, "micro_batch": micro_batch, "clip": 0.1}
    expected = in_one_process(make_model, batches=own_batches(), clip=0.1, run=own_backward)
    for steps in on_ranks(with_engine, 3, make_model, reference.sgd, own_batches(), options):
        reference.assert_equal_steps(steps, expected)
        for name in ("idle", "idle_scalar", "blocks.1.never.weight"):
            assert torch.equal(steps[-1].weights[name], make_model().get_parameter(name)), "decay must skip it"


def model_of_this_rank():
    return OwnModel(seed=dist.get_rank())


@pytest.mark.parametrize("zero", [0, 3])
def test_ranks_that_initialise_differently_take_the_first_ones_weights(zero):
    steps = on_ranks(with_engine, 3, model_of_this_rank, reference.sgd, own_batches(), {"zero": zero})[-1]
    reference.assert_equal_steps(steps, in_one_process(OwnModel, batches=own_batches(), run=own_backward))


def weighted_loss(output, batch):
    return (getattr(output, "logits", output).logsumexp(-1).square() * batch["importance"]).sum()


def total_importance(batch):
    return batch["importance"].sum()


def weighted_backward(model, batch):
    loss = weighted_loss(model(batch["input_ids"]), batch) / total_importance(batch)
    loss.backward()
    return loss.item(), 0


@pytest.mark.parametrize(("make_model", "ep"), [(OwnModel, 1), (partial(tiny_model, "mixtral"), 2)])
def test_loss_fn_with_count_fn(make_model, ep):
    batches = [{"input_ids": b["input_ids"], "importance": b["input_ids"] % 3 / 7} for b in own_batches()]
    options = {"ep": ep, "micro_batch": 2, "loss_fn": weighted_loss, "count_fn": total_importance}
    steps = on_ranks(with_engine, 2, make_model, reference.sgd, batches, options)[0]
    reference.assert_equal_steps(steps, in_one_process(make_model, batches=batches, run=weighted_backward))


def bad_count_on_one_rank():
    model = OwnModel()
    engine = sennit.parallelize(model, reference.sgd(model), loss_fn=weighted_loss, count_fn=total_importance)
    with pytest.raises(DataError) as caught:
        engine.step(ragged_batch(1, 4) | {"importance": torch.full((1, 4), 1.0 - 2 * engine.rank)}, local=True)
    return str(caught.value)


def test_a_bad_count_on_one_rank_stops_all():
    assert all("count_fn returned -4.0" in message for message in on_ranks(bad_count_on_one_rank, 2))


def two_groups(model):
    experts = [parameter for name, parameter in model.named_parameters() if ".experts." in name]
    others = [parameter for name, parameter in model.named_parameters() if ".experts." not in name]
    return torch.optim.SGD([{"params": experts, "lr": 0.3}, {"params": others}], lr=0.1, momentum=0.9)


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: step / 2, lambda step: 0.5**step])


def with_scheduler(is_made_first):
    model = tiny_model("mixtral")
    optimizer = two_groups(model)
    scheduler = schedule(optimizer) if is_made_first else None
    engine = sennit.parallelize(model, optimizer, ep=2, zero=3)
    scheduler = scheduler or schedule(optimizer)
    for batch in awkward_batches():
        engine.step(batch)
        scheduler.step()
    return engine.full_parameters()


@pytest.mark.parametrize("is_made_first", [True, False])
def test_scheduler_made_before_or_after(is_made_first):
    model = tiny_model("mixtral")
    scheduler = schedule(two_groups(model))
    for batch in awkward_batches():
        (step,) = reference.train(model, scheduler.optimizer, [batch])
        scheduler.step()
    reference.assert_equal_tensors(on_ranks(with_scheduler, 2, is_made_first)[1], step.weights)


class SoftSign(torch.optim.Optimizer):
    """A user's own element-wise optimizer, which Sennit cannot know by name."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * (parameter.grad * 100).tanh()


OPTIMIZERS = {name: partial(getattr(torch.optim, name), lr=0.01) for name in ELEMENT_WISE} | {
    "own": partial(SoftSign, lr=0.01),
    "amsgrad": partial(torch.optim.AdamW, lr=0.01, amsgrad=True, foreach=True),
    "primed Adagrad": partial(torch.optim.Adagrad, lr=0.01, initial_accumulator_value=0.1),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
}


def warmed_up(name, steps):
    model = OwnModel()
    optimizer = OPTIMIZERS[name](model.named_parameters())
    reference.train(model, optimizer, own_batches()[:steps], run=own_backward)
    return model, optimizer


def each_optimizer(zero, earlier_steps):
    engines = {name: sennit.parallelize(*warmed_up(name, earlier_steps), zero=zero, clip=0.1) for name in OPTIMIZERS}
    for engine in engines.values():
        for batch in own_batches():
            engine.step(batch)
    return {name: engine.full_parameters() for name, engine in engines.items()}


@pytest.mark.parametrize(("zero", "earlier_steps"), [(1, 0), (3, 2)])
@pytest.mark.sweep(2)
def test_element_wise_optimizers_fresh_and_with_state(zero, earlier_steps):
    for name, weights in on_ranks(each_optimizer, 2, zero, earlier_steps)[-1].items():
        expected = reference.train(*warmed_up(name, earlier_steps), own_batches(), 0.1, run=own_backward)
        print(name)
        reference.assert_equal_tensors(weights, expected[-1].weights)


def test_every_optimizer_in_torch_is_accounted_for():
    kinds = {name for name, kind in vars(torch.optim).items() if isinstance(kind, type) and name != "Optimizer"}
    assert kinds - set(ELEMENT_WISE) == {"Muon", "Adafactor", "LBFGS", "SparseAdam"}


def adagrad(model):
    return OPTIMIZERS["primed Adagrad"](model.parameters())


def adagrad_on_an_opened_model():
    model = sennit.open_model(tiny_config("mixtral"))
    engine = sennit.parallelize(model, adagrad(model), ep=2)
    return engine.full_parameters(), record(engine, awkward_batches())


def test_state_that_was_made_before_the_weights_were_read():
    first, steps = on_ranks(adagrad_on_an_opened_model, 2)[0]
    model = tiny_model("mixtral")
    model.load_state_dict(first)
    reference.assert_equal_steps(steps, reference.train(model, adagrad(model), awkward_batches()))


def on_matrices(name, model):
    return getattr(torch.optim, name)([parameter for parameter in model.parameters() if parameter.ndim == 2], lr=0.01)


def whole_or_refused(name):
    for make_model, options in [(OwnModel, {"zero": 1}), (partial(tiny_model, "mixtral"), {"zero": 0, "tp": 2})]:
        with pytest.raises(ModelError, match=f"{name} does not treat each element alone.*cuts .*weight.*zero=0"):
            with_engine(make_model, partial(on_matrices, name), [], options)
    return with_engine(matrices_only, partial(on_matrices, name), own_batches(), {"zero": 0})


def matrices_only():
    model = OwnModel()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim == 2)
    return model


@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
def test_other_optimizers_are_exact_or_refused_by_name(name):
    expected = in_one_process(matrices_only, partial(on_matrices, name), own_batches(), run=own_backward)
    reference.assert_equal_steps(on_ranks(whole_or_refused, 2, name)[1], expected)


class PartlyNormalised(torch.optim.Optimizer):
    """A user's own optimizer, which needs whole weights in only one of its groups."""

    def __init__(self, model):
        super().__init__([each for name, each in model.named_parameters() if "q_proj" in name], {"lr": 0.1})
        rest = [each for name, each in model.named_parameters() if "q_proj" not in name]
        self.add_param_group({"params": rest, "is_plain": True})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad / (1 if "is_plain" in group else parameter.grad.norm())


def test_an_optimizer_is_refused_only_for_the_weights_that_are_cut():
    arguments = partial(tiny_model, "mixtral"), PartlyNormalised, awkward_batches()
    reference.assert_equal_steps(
        on_ranks(with_engine, 2, *arguments, {"zero": 0, "ep": 2})[0], in_one_process(*arguments)
    )
    with pytest.raises(ModelError, match="cuts model.layers.0.self_attn.q_proj.weight"):
        on_ranks(with_engine, 2, *arguments, {"zero": 1, "ep": 2})


def two_engines():
    models = tiny_model("mixtral"), tiny_model("gpt_oss")
    layouts = {"ep": 2, "zero": 3}, {"ep": 1, "zero": 1}
    engines = [sennit.parallelize(m, reference.sgd(m), **layout) for m, layout in zip(models, layouts, strict=True)]
    for batch in awkward_batches():
        for engine in engines:
            engine.forward_backward(batch)
        for engine in reversed(engines):
            engine.update()
    return [engine.full_parameters() for engine in engines]


def test_two_engines_in_one_process():
    for family, weights in zip(("mixtral", "gpt_oss"), on_ranks(two_engines, 2)[0], strict=True):
        reference.assert_equal_tensors(weights, in_one_process(partial(tiny_model, family))[-1].weights)


def twice_before_update(zero):
    model, (first, second, third) = tiny_model("qwen2_moe"), awkward_batches()
    engine = sennit.parallelize(model, reference.sgd(model), ep=2, zero=zero)
    engine.forward_backward(first)
    engine.forward_backward(second)
    # Reading the gradients completes their sums, which must not then be summed again.
    engine.full_gradients()
    engine.forward_backward(third)
    return engine.full_gradients(), engine.update(), engine.full_parameters()


def all_backward(model, batches):
    return sum(reference.backward(model, batch)[0] for batch in batches), 0


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.sweep(3)
def test_gradients_add_up_until_update(zero):
    (expected,) = in_one_process(partial(tiny_model, "qwen2_moe"), batches=[awkward_batches()], run=all_backward)
    gradients, report, weights = on_ranks(twice_before_update, 4, zero)[-1]
    reference.assert_equal_tensors(gradients, expected.gradients)
    reference.assert_equal_tensors(weights, expected.weights)
    assert report.grad_norm == pytest.approx(expected.grad_norm, rel=2e-4)
    assert report.tokens == sum((batch["labels"][:, 1:] != -100).sum() for batch in awkward_batches())


def bad_batches_then_good_ones():
    model, rank, good = tiny_model("mixtral"), dist.get_rank(), ragged_batch(3, 6)
    engine = sennit.parallelize(model, reference.sgd(model), ep=3)
    too_large = good | {"input_ids": good["input_ids"].masked_fill(torch.arange(6) == 4, VOCABULARY)}
    for batch, local, message in [
        (ragged_batch(3, 6, seed=rank // 2), False, "Ranks 0 and 2 passed different batches.*local=True"),
        (good | {"source": [f"file {rank}"] * 3}, False, "Ranks 0 and 1 passed different batches"),
        (too_large, False, "input_ids has the token id 61, outside the model's vocabulary of 61"),
        (too_large if rank == 1 else good, True, "token id 61"),
        (good | {"labels": good["labels"] - 1}, False, "labels has the token id -101"),
        (good | {"labels": good["labels"][:2]}, False, "number of rows"),
        (good | {"labels": good["labels"].tolist()}, False, "labels is a list"),
        (good | {"attention_mask": good["attention_mask"].numpy()}, False, "attention_mask is a ndarray"),
        (good | {"attention_mask": good["attention_mask"][:, :4]}, False, r"attention_mask.*\[3, 4\]"),
        (good | {"input_ids": good["input_ids"].float()}, False, "must be integers"),
        ({"input_ids": good["input_ids"]}, False, "no labels"),
        ({"input_ids": good["input_ids"]} if rank == 2 else good, True, "labels"),
        (good["input_ids"], False, "dict of tensors"),
        (good, rank == 0, "local=True and others did not"),
    ]:
        with pytest.raises(DataError, match=message):
            engine.step(batch, local=local)
    return record(engine, awkward_batches())


def test_a_bad_batch_is_one_error_on_every_rank_and_changes_nothing():
    steps = on_ranks(bad_batches_then_good_ones, 3)[0]
    reference.assert_equal_steps(steps, in_one_process(partial(tiny_model, "mixtral")))


def bad_options_then_good_ones():
    model = tiny_model("mixtral")
    optimizer = reference.sgd(model)
    for options, error, message in [
        ({"ep": 2}, LayoutError, "ep=2 does not divide 3 ranks. Use ep=1 or 3"),
        ({"ep": 0}, OptionError, "ep=0"),
        ({"zero": 4}, OptionError, "zero=4 is not a choice"),
        ({"microbatch": 2}, OptionError, "no option 'microbatch'. The nearest is 'micro_batch'"),
        ({"zero": dist.get_rank()}, OptionError, "Pass the same on every rank"),
        ({"loss_fn": "cross_entropy"}, OptionError, "loss_fn='cross_entropy'"),
    ]:
        with pytest.raises(error, match=message):
            sennit.parallelize(model, optimizer, **options)
    with pytest.raises(ModelError, match="not the model's"):
        sennit.parallelize(model, reference.sgd(OwnModel()))
    with pytest.raises(ModelError, match="no stacked experts"):
        with_engine(OwnModel, reference.sgd, [], {"ep": 3})
    engine = sennit.parallelize(model, optimizer, ep=3)
    with pytest.raises(ModelError, match="parallelize already"):
        sennit.parallelize(model, optimizer, ep=3)
    return record(engine, awkward_batches())


def test_a_bad_option_is_one_error_on_every_rank_and_changes_nothing():
    steps = on_ranks(bad_options_then_good_ones, 3)[0]
    reference.assert_equal_steps(steps, in_one_process(partial(tiny_model, "mixtral")))


@pytest.mark.parametrize("by_hand", [False, True])
def test_stepping_the_optimizer_in_place_of_update_is_refused(by_hand):
    model, batch = tiny_model("mixtral"), ragged_batch(2, 5)
    optimizer = reference.sgd(model)
    engine = sennit.parallelize(model, optimizer, precision="bf16")
    engine.backward(engine(**batch).loss) if by_hand else engine.forward_backward(batch)
    with pytest.raises(sennit.OptionError, match=r"Call engine.update\(\)"):
        optimizer.step()
    assert engine.update().grad_norm > 0
    weights = engine.full_parameters()
    optimizer.step()  # With no gradients waiting, it is as harmless as ever.
    reference.assert_equal_tensors(engine.full_parameters(), weights, tolerance=0)


def test_a_hand_written_loop_is_refused_terms_that_it_would_not_add():
    batch = ragged_batch(2, 5)
    for name, value in {"balance": "layer", "z_weight": 0.1}.items():
        model = tiny_model("mixtral")
        with pytest.raises(sennit.OptionError, match=f"lack the term of {name}="):
            sennit.parallelize(model, reference.sgd(model), **{name: value})(**batch)
    model, plain = tiny_model("mixtral"), tiny_model("mixtral")
    engine = sennit.parallelize(model, reference.sgd(model))
    for _ in range(2):
        engine.backward(engine(**batch).loss)
        plain(**batch).loss.backward()
    reference.assert_equal_tensors(engine.full_gradients(), {name: w.grad for name, w in plain.named_parameters()})
