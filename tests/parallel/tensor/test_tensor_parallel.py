"""Attention, MLPs and the experts' tokens under tensor parallelism."""

import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import reference
import sennit
from families import BALANCED, COMMON, DENSE, MOE, VOCABULARY, awkward_batches, ragged_batch, randomise, tiny_model
from harness import on_ranks
from parity import assert_parity, record, train_reference
from sennit.errors import LayoutError, ModelError, OptionError
from sennit.parallel.tensor.plan import plan_splits
from sennit.parallel.tensor.split import Partition

PLAN = {"layers.*.widen": "colwise", "layers.*.narrow": "rowwise"}
NO_DROPOUT = {
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "bert": {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0, "is_decoder": True},
    "phi3": {"pad_token_id": 0},
}


def any_model(family, **overrides):
    if family in MOE | DENSE:
        return tiny_model(family, **overrides)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | NO_DROPOUT[family] | overrides)
    return randomise(transformers.AutoModelForCausalLM.from_config(config))


def train_and_measure(make_model, options):
    model = make_model()
    steps = record(sennit.parallelize(model, reference.sgd(model), **options), awkward_batches())
    return steps, {name: parameter.numel() for name, parameter in model.named_parameters()}


def assert_split_and_equal(make_model, tp, whole=()):
    """Every matrix of attention and of the dense MLPs is cut, but for those in `whole`."""
    results = on_ranks(train_and_measure, tp, make_model, {"tp": tp})
    expected = train_reference(make_model, awkward_batches(), {})
    for steps, stored in results:
        reference.assert_equal_steps(steps, expected)
        for name, tensor in expected[0].weights.items():
            in_block = any(part.isdigit() for part in name.split("."))
            is_exempt = any(part in name for part in (".experts.", "gate.", "router", "_a_proj", *whole))
            if in_block and tensor.ndim == 2:
                assert stored[name] * (1 if is_exempt else tp) == tensor.numel(), name


@pytest.mark.parametrize("family", [*MOE, *DENSE, *NO_DROPOUT])
@pytest.mark.sweep(6)
def test_a_family_is_split_and_equals_one_process(family):
    assert_split_and_equal(partial(any_model, family), tp=2)


@pytest.mark.parametrize("family", ["olmoe", "gpt_oss", "phi3"])
@pytest.mark.sweep(2)
def test_fewer_key_value_heads_than_ranks(family):
    assert_split_and_equal(partial(any_model, family), tp=4, whole=("k_proj", "v_proj", "qkv_proj"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"ep": 4, "zero": 3, "recompute": True, "clip": 0.1}),
        ("olmoe", {"ep": 2, "zero": 2}),
        ("gpt_oss", {"zero": 0}),
        ("qwen2_moe", {"ep": 2, "zero": 1}),
    ],
)
@pytest.mark.sweep(6)
def test_with_data_and_expert_parallelism_and_a_balance_loss(family, options):
    steps = assert_parity(partial(tiny_model, family, **BALANCED), 4, tp=2, **options)
    assert steps[0].aux_loss > 0


def test_a_rank_whose_share_has_no_token():
    assert_parity(partial(tiny_model, "mixtral"), 4, [ragged_batch(1, 3)], tp=4, ep=2)


def partly_frozen():
    model = tiny_model("deepseek_v3")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("embed", "layers.0.", "o_proj", "q_a_")))
    return model


def test_frozen_weights():
    assert_parity(partly_frozen, 2, tp=2)


def train_with_dropout(precision):
    model = tiny_model("qwen3_moe", attention_dropout=0.3)
    torch.manual_seed(torch.distributed.get_rank())
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: F.dropout(output, 0.3))
    engine = sennit.parallelize(model, reference.sgd(model), tp=2, ep=2, precision=precision, recompute=True)
    assert not any(engine.step(batch).skipped for batch in awkward_batches())
    return {name: p.detach() for name, p in model.named_parameters() if "norm" in name or name.endswith("gate.weight")}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_replicas_stay_bit_equal_with_dropout(precision):
    first, second = on_ranks(train_with_dropout, 2, precision)
    start = tiny_model("qwen3_moe").state_dict()
    assert len(first) == 11
    for name, tensor in first.items():
        assert torch.equal(tensor, second[name]), name
        assert not torch.equal(tensor, start[name].to(tensor.dtype)), name


def open_train_and_export(source, target):
    model = sennit.open_model(source)
    engine = sennit.parallelize(model, reference.sgd(model), tp=2)
    for batch in awkward_batches():
        engine.step(batch)
    engine.export(target)


@pytest.mark.parametrize("family", ["phi3", "gpt_oss"])
def test_from_files_to_files(family, tmp_path):
    any_model(family).save_pretrained(tmp_path / "in")
    on_ranks(open_train_and_export, 2, str(tmp_path / "in"), str(tmp_path / "out"))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = train_reference(partial(any_model, family), awkward_batches(), {})[-1].weights
    reference.assert_equal_tensors(dict(exported.named_parameters()), expected)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.widen, self.narrow = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)
        self.gain, self.activation = nn.Parameter(torch.tensor([1.5])), F.gelu

    def forward(self, hidden):
        return hidden + self.narrow(self.gain * self.activation(self.widen(self.norm(hidden))))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.layers = nn.Sequential(Block(), Block())

    def forward(self, input_ids):
        return self.head(self.layers(self.embed(input_ids)))


def own_loss(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")


def own_count(batch):
    return (batch["labels"] != -100).sum()


def own_backward(model, batch):
    loss = own_loss(model(batch["input_ids"]), batch) / own_count(batch)
    loss.backward()
    return loss.item(), 0.0


def train_own():
    model = Own()
    engine = sennit.parallelize(model, reference.sgd(model), tp=2, tp_plan=PLAN, loss_fn=own_loss, count_fn=own_count)
    return record(engine, awkward_batches()), model.layers[1].widen.weight.shape


def test_a_model_of_ones_own_with_a_plan():
    model = Own()
    expected = reference.train(model, reference.sgd(model), awkward_batches(), run=own_backward)
    for steps, shape in on_ranks(train_own, 2):
        reference.assert_equal_steps(steps, expected)
        assert shape == (6, 8)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (["layers.*.widen"], "does not map"),
        (PLAN | {"layers.*.widen": "columns"}, "style 'columns'"),
        (PLAN | {"blocks.*.up": "colwise"}, "matches no module"),
        (PLAN | {"layers.*.norm": "colwise"}, "layers.0.norm, a LayerNorm"),
        ({"layers.*.widen": "colwise"}, "layers.0.widen without a partner"),
    ],
)
def test_a_bad_plan_is_refused(plan, message):
    with pytest.raises(OptionError, match=message):
        plan_splits(Own(), 2, plan)


def test_a_plan_that_would_change_the_result_is_refused():
    mixing = Own()
    mixing.layers[1].activation = partial(F.softmax, dim=-1)
    with pytest.raises(ModelError, match=r"layers.1.widen, layers.1.narrow with tp=2: its output differs"):
        plan_splits(mixing, 2, PLAN)
    with pytest.raises(ModelError, match="5 does not divide its width"):
        plan_splits(Own(), 5, PLAN)
    tied = Own()
    tied.layers[1].widen.weight = tied.layers[0].widen.weight
    with pytest.raises(ModelError, match="also used elsewhere"):
        plan_splits(tied, 2, PLAN)


def test_a_degree_that_does_not_fit_the_heads_is_refused():
    with pytest.raises(LayoutError, match=r"tp=3 does not fit the 4 heads .* Use tp=1, 2 or 4\."):
        plan_splits(tiny_model("llama"), 3, None)
    with pytest.raises(LayoutError, match=r"3 key-value heads .* Use tp=1, 3 or 6\."):
        plan_splits(tiny_model("llama", hidden_size=24, num_attention_heads=6, num_key_value_heads=3), 2, None)


def llama_that_mixes_its_width():
    model = tiny_model("llama")
    model.model.layers[1].mlp.act_fn = nn.Softmax(dim=-1)
    return model


def train_and_listen():
    messages, handler = [], logging.Handler()
    handler.emit = lambda entry: messages.append(entry.getMessage())
    logging.getLogger("sennit").addHandler(handler)
    return *train_and_measure(llama_that_mixes_its_width, {"tp": 2}), messages


def test_a_module_that_cannot_be_split_stays_whole_with_one_warning():
    (steps, stored, messages), (_, _, silence) = on_ranks(train_and_listen, 2)
    reference.assert_equal_steps(steps, train_reference(llama_that_mixes_its_width, awkward_batches(), {}))
    assert stored["model.layers.1.mlp.up_proj.weight"] == 2 * stored["model.layers.0.mlp.up_proj.weight"]
    assert len(messages) == 1
    assert "model.layers.*.mlp, because its output differs" in messages[0]
    assert not silence


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 6), st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_the_ranks_runs_cover_a_fused_layer_once(ranks, lengths):
    cut = Partition(tuple((length * ranks, ranks) for length in lengths))
    positions = [position for index in range(ranks) for run in cut.runs(index, ranks) for position in run]
    assert sorted(positions) == list(range(sum(lengths) * ranks))
