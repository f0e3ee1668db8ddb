"""Pipeline stages against one process."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import reference
import sennit
from families import DENSE, MOE, deep, ragged_batch, randomise
from harness import on_ranks
from parity import SCHEDULES, assert_parity, record


@pytest.mark.parametrize("pp", [2, 3, 4])
@pytest.mark.parametrize("family", [*MOE, *DENSE])
@pytest.mark.sweep(7)
def test_stages_alone(family, pp):
    assert_parity(deep(family, tie_word_embeddings=pp != 3), pp, pp=pp, clip=0.5)


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.sweep(15)
def test_each_schedule_under_each_zero_stage(schedule, zero):
    options = {"pp": 2, "ep": 1 + zero % 2, "zero": zero, "schedule": schedule, "recompute": zero in (1, 2)}
    assert_parity(deep("mixtral", 5, tie_word_embeddings=True), 4, clip=0.5, **options)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.sweep(6)
def test_micro_batches_of_two_sizes_and_a_count_that_needs_filling(schedule):
    batches = [ragged_batch(9, 7), ragged_batch(2, 5), ragged_batch(13, 7)]
    assert_parity(deep("gpt_oss"), 2, batches, pp=2, schedule=schedule, micro_batch=2)


def train_with_late_layers_only(schedule):
    def make():
        model = deep("llama")()
        for name, parameter in model.named_parameters():
            parameter.requires_grad = any(part in name for part in ("layers.2", "layers.3", "lm_head"))
        return model

    model, whole, batches = make(), make(), [ragged_batch(8, 5), ragged_batch(3, 6)]
    steps = record(sennit.parallelize(model, reference.sgd(model), pp=2, schedule=schedule), batches)
    reference.assert_equal_steps(steps, reference.train(whole, reference.sgd(whole), batches))


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_a_frozen_first_stage(schedule):
    on_ranks(train_with_late_layers_only, 4, schedule)


def stored_layers(options):
    model = deep("mixtral", 5, tie_word_embeddings=True)()
    optimizer = reference.sgd(model)
    engine = sennit.parallelize(model, optimizer, **options)
    for seed in range(3):
        engine.step(ragged_batch(4, 6, seed))
    held = {id(parameter) for parameter in optimizer.param_groups[0]["params"]}
    names = [name for name, parameter in model.named_parameters() if id(parameter) in held]
    others = [p.untyped_storage().nbytes() for p in model.parameters() if id(p) not in held]
    assert max(others) <= 4
    layers = sorted({int(name.split(".")[2]) for name in names if ".layers." in name})
    assert layers == engine.layout.layers(engine.rank, 5, options.get("cut"))
    return layers, model.lm_head.weight.detach().clone() if "model.embed_tokens.weight" in names else None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pp": 3}, [[0, 1], [2, 3], [4]]),
        ({"pp": 2, "cut": [1, 4]}, [[0], [1, 2, 3, 4]]),
        ({"pp": 2, "cut": [1, 2, 1, 1], "schedule": "interleaved"}, [[0, 3], [1, 2, 4]]),
    ],
)
@pytest.mark.sweep(3)
def test_a_stage_stores_only_its_layers_and_tied_weights_stay_bit_equal(options, expected):
    layers, tied = zip(*on_ranks(stored_layers, options["pp"], options), strict=True)
    assert list(layers) == expected
    assert torch.equal(tied[0], tied[-1])
    assert all(copy is None for copy in tied[1:-1])


def use_every_call(source, target, schedule):
    model, whole = sennit.open_model(source), transformers.AutoModelForCausalLM.from_pretrained(source).train()
    engine = sennit.parallelize(model, reference.sgd(model), pp=2, ep=2, zero=3, schedule=schedule)
    batch = ragged_batch(5, 7)
    first = engine.step(batch)
    (expected,) = reference.train(whole, reference.sgd(whole), [batch])
    assert first.loss == pytest.approx(expected.loss, rel=1e-5)
    assert [sum(layer) for layer in first.tokens_per_expert] == [2 * int(batch["attention_mask"].sum())] * 4
    assert engine.evaluate(batch).loss == pytest.approx(reference.backward(whole, batch)[0], rel=1e-5)
    engine.export(target)
    exported = transformers.AutoModelForCausalLM.from_pretrained(target)
    for other in (whole, exported):
        torch.testing.assert_close(engine.predict(batch), other(**batch).logits, rtol=1e-4, atol=1e-5)
    mine = {key: rows[: 0 if engine.data_rank else 5] for key, rows in batch.items()}
    (expected,) = reference.train(whole, reference.sgd(whole), [batch])
    engine.forward_backward(mine, local=True)
    reference.assert_equal_tensors(engine.full_gradients(), expected.gradients)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
@pytest.mark.sweep(2)
def test_open_evaluate_predict_export_and_local_rows(tmp_path, schedule):
    deep("granitemoe", tie_word_embeddings=True)().save_pretrained(tmp_path / "in")
    on_ranks(use_every_call, 4, tmp_path / "in", tmp_path / "out", schedule)


def overflow_on_one_stage():
    model = deep("mixtral")()
    engine = sennit.parallelize(model, reference.sgd(model), pp=2, ep=2, precision="fp16")
    while engine.step(ragged_batch(4, 6)).skipped:
        pass
    before, scale = engine.full_parameters(), engine.loss_scale
    engine.forward_backward(ragged_batch(4, 6))
    if engine.rank == 3:
        model.model.layers[3].mlp.experts.forward.stacked.main_grads["down_proj"].total()[0, 0, 0] = torch.inf
    assert engine.update().skipped
    assert engine.loss_scale == scale / 2
    reference.assert_equal_tensors(engine.full_parameters(), before, tolerance=0)


def test_an_overflow_in_one_expert_of_one_stage_skips_the_step_everywhere():
    on_ranks(overflow_on_one_stage, 4)


def bert(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return randomise(kind(transformers.BertConfig(vocab_size=61, num_labels=3, **sizes, **dropout)))


def summed_square(output, _batch):
    return output.pooler_output.square().sum()


def train_bert(kind, options):
    batch, model, whole = ragged_batch(5, 7), bert(kind), bert(kind)
    batch["labels"] = torch.tensor([0, 1, 2, 1, 0])
    if kind is transformers.BertModel:
        del batch["labels"]
        options = options | {"loss_fn": summed_square}

    def run(model, batch):
        output = model(**batch)
        loss = output.loss if "labels" in batch else summed_square(output, batch) / 5
        loss.backward()
        return loss.item(), 0

    steps = record(sennit.parallelize(model, reference.sgd(model), **options), [batch] * 2)
    reference.assert_equal_steps(steps, reference.train(whole, reference.sgd(whole), [batch] * 2, run=run))


@pytest.mark.parametrize("kind", [transformers.BertModel, transformers.BertForSequenceClassification])
@pytest.mark.sweep(2)
def test_encoders(kind):
    on_ranks(train_bert, 4, kind, {"pp": 2, "tp": 2})


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.linear, self.number = nn.Linear(8, 8), number

    def forward(self, hidden, condition, notes):
        hidden = self.linear(hidden + condition).tanh()
        if notes is not None and self.number == 1:
            notes["kept"] = hidden * 2
        if notes is not None and self.number == 2:
            hidden = hidden + notes["kept"]
        return {"hidden": hidden, "best": hidden.argmax(dim=-1), "nothing": None}


class Tangled(nn.Module):
    """Has weights that feed every layer, a skip over several layers, and work in place between layers."""

    def __init__(self, notes=False, loops=1):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.condition, self.head = nn.Embedding(61, 8), nn.Embedding(61, 8), nn.Linear(8, 61)
        self.layers = nn.ModuleList(Layer(number) for number in range(4))
        self.notes, self.loops = notes, loops

    def forward(self, input_ids, labels):
        hidden, condition, outputs = self.embed(input_ids), self.condition(input_ids), []
        notes = {} if self.notes else None
        for layer in [*self.layers] * self.loops:
            outputs.append(layer(hidden, condition, notes))
            hidden = outputs[-1]["hidden"].clone().mul_(1.5)
        logits = self.head(hidden + outputs[0]["hidden"] * outputs[1]["best"][..., None])
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train_tangled(notes, options):
    def run(model, batch):
        loss = model(**batch)
        loss.backward()
        return loss.item(), 0

    batches = [{key: ragged_batch(5, n)[key] for key in ("input_ids", "labels")} for n in (4, 6)]
    model, whole = Tangled(notes), Tangled(notes)
    steps = record(sennit.parallelize(model, reference.sgd(model), **options), batches)
    reference.assert_equal_steps(steps, reference.train(whole, reference.sgd(whole), batches, run=run))


@pytest.mark.parametrize(("notes", "ranks", "options"), [(False, 4, {"pp": 4}), (True, 4, {"pp": 2, "zero": 3})])
@pytest.mark.sweep(2)
def test_a_model_whose_layers_are_no_simple_chain(notes, ranks, options):
    on_ranks(train_tangled, ranks, notes, options)


class NeedsImages(Tangled):
    def forward(self, pixels, labels):
        return super().forward(pixels.sum(dim=(2, 3)).long(), labels)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (deep("llama", 1), {}, sennit.LayoutError, "1 layers are too few for 2 stages"),
        (deep("llama", 3), {"schedule": "interleaved"}, sennit.LayoutError, "too few for 4 stages"),
        (deep("llama"), {"cut": [1, 2]}, sennit.LayoutError, r"4 in all. Use one like \[2, 2\]"),
        (partial(Tangled, True), {"cut": [2, 2]}, sennit.ModelError, "layers.1 hands a tensor to layers.2.*layer 1,"),
        (partial(Tangled, loops=2), {}, sennit.ModelError, "layers.0 runs more than once"),
        (NeedsImages, {}, sennit.ModelError, "example="),
        (partial(nn.Linear, 2, 2), {}, sennit.ModelError, "no list of layers"),
    ],
)
def test_refusals_come_before_any_collective(monkeypatch, make, options, error, message):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    model = make()
    with pytest.raises(error, match=message):
        sennit.parallelize(model, reference.sgd(model), pp=2, **options)


def make_mistakes():
    model = NeedsImages()
    batch = {"pixels": torch.ones(4, 3, 2, 2), "labels": torch.ones(4, 3).long()}
    engine = sennit.parallelize(model, reference.sgd(model), pp=2, example=batch)
    assert engine.step(batch).loss == pytest.approx(NeedsImages()(**batch).item())
    with pytest.raises(sennit.LayoutError, match="Use step"):
        engine(**batch)
    model = deep("llama")()
    engine = sennit.parallelize(model, reference.sgd(model), pp=2, loss_fn=lambda output, _: output.logits)
    with pytest.raises(sennit.ModelError, match="loss_fn returned shape"):
        engine.step(ragged_batch(4, 5))


def test_an_example_batch_and_mistakes_that_only_one_stage_sees():
    on_ranks(make_mistakes, 2)
