"""A fixed sample of what `make models` checks, and models that Sennit has never seen."""

import pytest
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import reference
import sennit
from families import WITH_ROUTER_LOGITS, if_installed, ragged_batch, tiny_model
from harness import on_ranks
from installed_families import moe_families, sample_config
from sennit.parallel.tensor.plan import plan_splits
from sennit.probe.padding import ignores_padding
from sennit.probe.shrink import seeded_model, shrink

# Mamba, linear attention, a norm after each expert, ungated experts, several streams, state between blocks, images.
SAMPLE = ["jamba", "qwen3_next", "ergo", "nemotron_h", "deepseek_v4", "zaya", "qwen3_vl_moe"]


def test_the_families_come_from_the_installed_transformers():
    assert len(moe_families()) >= 48  # in transformers 5.17
    assert {"mixtral", "gpt_oss", "jamba"} <= set(moe_families()) and "llama" not in moe_families()


@pytest.mark.parametrize("family", if_installed(*SAMPLE))
@pytest.mark.sweep(8)
def test_equal_under_all_kinds(family):
    verdict = sennit.verify(sample_config(family), nproc=4, ep=2, tp=2, pp=2)
    assert verdict, str(verdict)


def train_and_export(folder):
    model = sennit.open_model(folder / "in")
    engine = sennit.parallelize(model, reference.sgd(model), ep=2)
    engine.step(ragged_batch(3, 8))
    engine.export(folder / "out")
    return engine.predict({"input_ids": ragged_batch(3, 8)["input_ids"]})


@pytest.mark.parametrize("family", if_installed("ergo", "nemotron_h", "qwen3_vl_moe"))
@pytest.mark.sweep(3)
def test_through_files(tmp_path, family):
    model = seeded_model(shrink(sample_config(family)))
    model.save_pretrained(tmp_path / "in")
    logits = on_ranks(train_and_export, 2, tmp_path)[0]
    exported = type(model).from_pretrained(tmp_path / "out")(ragged_batch(3, 8)["input_ids"]).logits
    torch.testing.assert_close(exported, logits, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(model(ragged_batch(3, 8)["input_ids"]).logits, logits, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"balance": "layer"}, {"balance": "none", "z_weight": 0.1}])
def test_router_logits_that_need_a_newer_transformers_are_asked_for_by_name(monkeypatch, options):
    model = tiny_model("granitemoe", output_router_logits=True)
    if "granitemoe" in WITH_ROUTER_LOGITS:
        monkeypatch.setattr("sennit.model.traits.transformers.__version__", "5.17.0")
        model._can_record_outputs = model.model._can_record_outputs = {}
    with pytest.raises(sennit.ModelError, match=r"Install transformers 5\.20"):
        sennit.parallelize(model, reference.sgd(model), **options)


def test_shrinking_keeps_the_structure():
    real = transformers.DeepseekV3Config(tie_word_embeddings=True)
    small = shrink(real, ep=3, tp=4, layers=2)
    assert (small.num_hidden_layers, small.first_k_dense_replace, small.n_shared_experts) == (4, 3, 1)
    assert small.tie_word_embeddings and small.n_group > small.topk_group
    assert small.num_attention_heads == 4 and small.n_routed_experts % 3 == real.n_routed_experts % 3
    assert sum(parameter.numel() for parameter in seeded_model(small).parameters()) < 1e6


class Squashed(MixtralExperts):
    def forward(self, *inputs):
        return super().forward(*inputs).tanh()


class Renamed(MixtralExperts):
    pass


def test_experts_that_do_more_than_their_flags_say_are_refused():
    model = tiny_model("mixtral")
    experts = model.model.layers[1].mlp.experts
    experts.__class__ = Squashed
    with pytest.raises(sennit.ModelError, match=r"layers\.1\.mlp\.experts does more than its flags"):
        sennit.parallelize(model, reference.sgd(model))
    experts.__class__, experts.gain = Renamed, torch.nn.Parameter(torch.ones(32))
    with pytest.raises(sennit.ModelError, match="has a parameter gain"):
        sennit.parallelize(model, reference.sgd(model))
    del experts.gain
    assert sennit.parallelize(model, reference.sgd(model)).step(ragged_batch(2, 5)).grad_norm > 0


def test_a_weight_that_is_read_outside_its_module_is_not_split():
    model = tiny_model("llama")
    model.model.layers[0].register_forward_hook(lambda layer, _, hidden: hidden * layer.mlp.up_proj.weight.norm())
    assert plan_splits(model, 2, None).replicated == {"model.layers.0.mlp": "its weights are also used elsewhere"}


def call_backward_on_the_loss():
    model = tiny_model("mixtral")
    engine = sennit.parallelize(model, reference.sgd(model))
    engine(**ragged_batch(2, 5)).loss.backward()
    with pytest.raises(sennit.OptionError, match=r"engine\.backward"):
        engine.update()


def test_a_hand_written_loop_that_goes_round_the_engine_is_stopped():
    on_ranks(call_backward_on_the_loss, 2)


@pytest.mark.slow
@pytest.mark.parametrize("family", if_installed("muse_spark"))
def test_a_norm_that_all_experts_use_gets_every_tokens_gradient(family):
    verdict = sennit.verify(sample_config(family), nproc=4, ep=2, tp=2, zero=3)
    assert verdict, verdict


@pytest.mark.parametrize("family", if_installed("kolibri1_1"))
def test_a_model_that_expects_padding_on_the_left_gets_its_rows_as_they_came(family, caplog):
    model, batch = seeded_model(shrink(sample_config(family))).eval(), ragged_batch(1, 30, seed=1)
    assert batch["attention_mask"].sum() < 24, "Some columns must be such as the engine would leave out."
    expected = model(**batch).loss.item()
    assert sennit.parallelize(model, None).evaluate(batch).loss == pytest.approx(expected, rel=1e-5)
    assert "padded on the right" in caplog.text and ignores_padding(tiny_model("gpt_oss"))
