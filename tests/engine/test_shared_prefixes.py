"""Rows that start alike give the result of the rows alone, and their common tokens are computed once."""

from functools import partial

import pytest
import torch

import reference
import sennit
from families import BALANCED, tiny_model
from harness import on_ranks
from installed_families import sample_config
from packed import each_alone
from parity import record, train_reference
from sennit.model.lora import add_lora
from sennit.model.lora.wrapping import set_dropout
from sennit.probe.shrink import seeded_model, shrink
from stand_in import StandIn
from trees import packed_tree_batch, tree_batch


def adapted(family, dropout=0.0):
    model = add_lora(tiny_model(family), 2)
    if dropout:
        set_dropout(model, dropout)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    return model


def shrunk(family):
    return seeded_model(shrink(sample_config(family), ep=2, tp=2))


def train(make_model, batches, options):
    model = make_model()
    engine = sennit.parallelize(model, reference.sgd(model), **options)
    report = engine.evaluate(batches[0])
    return report, engine.log_probs(batches[0]), record(engine, batches)


BALANCED_MIXTRAL = partial(tiny_model, "mixtral", **BALANCED)
CASES = [
    (BALANCED_MIXTRAL, 2, {"ep": 2, "micro_batch": 3}),
    (BALANCED_MIXTRAL, 2, {"pp": 2, "micro_batch": 4, "recompute": True}),
    (partial(tiny_model, "gpt_oss"), 2, {"tp": 2, "recompute_keeps": "attention"}),
    (partial(tiny_model, "gemma2"), 3, {"cp": 3}),
    (partial(adapted, "deepseek_v3"), 2, {"zero": 3, "recompute": True}),
    (partial(shrunk, "qwen3_next"), 2, {"cp": 2, "ep": 2, "balance": "none"}),
    (partial(tiny_model, "granitemoe"), 4, {"pp": 2, "ep": 2, "zero": 2, "schedule": "zero-bubble", "micro_batch": 4}),
    (partial(adapted, "qwen3_moe"), 4, {"tp": 2, "cp": 2, "ep": 4}),
    (partial(tiny_model, "qwen2_moe"), 2, {"zero": 0, "offload": ["weights", "activations"]}),
    (partial(tiny_model, "olmoe"), 1, {"compile": True}),
]


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 20))])
def test_drawn_trees_equal_the_stock_model_on_the_rows_alone(seed):
    make_model, ranks, options = CASES[seed % len(CASES)]
    batches = [tree_batch(seed), tree_batch(seed + 100)]
    report, log_probs, steps = on_ranks(train, ranks, make_model, batches, options)[0]
    assert report.shared_tokens > 0
    reference.assert_equal_steps(steps, train_reference(make_model, batches, options))

    rows, model, choices = batches[0], make_model().eval(), []
    for name, module in model.named_modules():
        if name.endswith("experts") and "shared" not in name:
            module.register_forward_pre_hook(lambda _, inputs: choices.append(inputs[1]))
    logits = model(input_ids=rows["input_ids"], attention_mask=rows["attention_mask"]).logits[:, :-1]
    expected = -torch.nn.functional.cross_entropy(logits.mT, rows["labels"][:, 1:], reduction="none")
    torch.testing.assert_close(log_probs[:, 1:], expected, rtol=1e-4, atol=1e-5)
    for counts, chosen in zip(report.tokens_per_expert, choices, strict=True):
        real = chosen[rows["attention_mask"].flatten() == 1]
        assert list(counts) == real.flatten().bincount(minlength=len(counts)).tolist()


def test_packed_documents_share_too():
    make_model, batches = partial(tiny_model, "qwen3_moe"), [packed_tree_batch(0), packed_tree_batch(1)]
    report, _, steps = on_ranks(train, 2, make_model, batches, {"ep": 2})[0]
    assert report.shared_tokens > 0
    model = make_model()
    reference.assert_equal_steps(steps, reference.train(model, reference.sgd(model), batches, run=each_alone))


def squared(log_probs, _batch):
    return log_probs.square().sum()


def with_and_without(family, options):
    """Other tests show that the result without sharing is right."""
    results = []
    for shares in (True, False):
        keywords = dict(options, share_prefixes=shares)
        batch = tree_batch(5)
        if keywords.pop("distills", False):
            keywords["teacher"] = sennit.parallelize(tiny_model("llama"), None)
        if keywords.pop("replays", False):
            batch["routed_experts"] = torch.tensor([1, 5]).repeat(*batch["input_ids"].shape, 2, 1)
            batch["routed_experts"][::2, 25, 1] = torch.tensor([2, 3])
        results.append(train(partial(tiny_model, family), [batch] * 2, keywords))
    return results


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"balance": "layer", "z_weight": 0.1, "micro_batch": 4, "replays": True}),
        ("mixtral", {"balance": "global", "micro_batch": 3, "distills": True}),
        ("glm4_moe", {"balance": "bias", "bias_rate": 0.1, "token_loss_fn": squared}),
    ],
    ids=["layer", "global", "bias"],
)
def test_balance_terms_and_other_losses_count_a_shared_token_each_time(family, options):
    (report, _, steps), (apart, _, expected) = on_ranks(with_and_without, 2, family, options | {"ep": 2})[0]
    assert report.shared_tokens > apart.shared_tokens == 0
    assert report.tokens_per_expert == apart.tokens_per_expert and report.z_loss == pytest.approx(apart.z_loss)
    reference.assert_equal_steps(steps, expected)


def watched(model):
    model.model.norm.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make_model", "shares_in_evaluation"),
    [
        (partial(tiny_model, "qwen3_moe", attention_dropout=0.1), True),
        (partial(tiny_model, "mixtral", router_jitter_noise=0.1), True),
        (partial(adapted, "llama", dropout=0.1), True),
        (lambda: watched(tiny_model("llama")), False),
        (partial(tiny_model, "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), False),
    ],
)
def test_rows_run_apart_where_sharing_could_change_the_result(make_model, shares_in_evaluation):
    model = make_model().train()
    engine = sennit.parallelize(model, reference.sgd(model), micro_batch=8)
    assert engine.step(tree_batch(0)).shared_tokens == 0
    assert (engine.evaluate(tree_batch(0)).shared_tokens > 0) == shares_in_evaluation


def test_the_experts_get_each_shared_token_once():
    model, batch, sizes = tiny_model("mixtral"), tree_batch(0), []
    engine = sennit.parallelize(model, reference.sgd(model))
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[:2].numel()))
    computed = batch["attention_mask"].sum() - engine.step(batch).shared_tokens
    assert computed <= sizes[0] < computed + 8 < batch["attention_mask"].sum() / 2


def on_the_cuda_path(family, shares):
    model = tiny_model(family, sliding_window=9)
    with StandIn() as gpu:
        engine = sennit.parallelize(model, reference.sgd(model), precision="bf16", share_prefixes=shares)
        engine.step(tree_batch(0))
        gpu.reset()
        return engine.step(tree_batch(1)), len(gpu.waits), gpu.varlen_calls


def test_on_the_cuda_path_it_takes_flash_attention_and_adds_no_host_synchronization():
    (report, waits, calls), (apart, waits_apart, _) = (
        on_ranks(on_the_cuda_path, 1, "mixtral", shares)[0] for shares in (True, False)
    )
    assert report.shared_tokens > 0 and calls == 4 and waits <= waits_apart
    assert (report.loss, report.grad_norm) == pytest.approx((apart.loss, apart.grad_norm), rel=0.02)


def generate(family):
    prompts = [list(range(3, 3 + length)) for length in (30, 24, 30, 30, 24, 9, 30)]
    results = []
    for shares in (True, False):
        model, tokens = tiny_model(family), []
        engine = sennit.parallelize(model, None, ep=2, share_prefixes=shares)
        model.model.embed_tokens.register_forward_pre_hook(
            lambda _, inputs, seen=tokens: seen.append(inputs[0].numel())
        )
        results.append((engine.generate(prompts, max_new_tokens=4), sum(tokens)))
    return results


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_generate_runs_a_repeated_prompt_once(family):
    for (samples, tokens), (apart, tokens_apart) in on_ranks(generate, 2, family):
        assert samples.tokens == apart.tokens and tokens < tokens_apart
        torch.testing.assert_close((samples.log_probs, samples.batch), (apart.log_probs, apart.batch))
