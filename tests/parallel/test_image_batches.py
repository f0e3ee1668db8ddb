"""Batches in which only some rows have images give one process's result in every layout."""

from functools import partial

import pytest
import torch

import reference
import sennit
from collective_order import replay
from families import if_installed, ragged_batch, tiny_model
from harness import on_ranks
from image_cases import IMAGE, backward_whole, image_batch, mixed_batches, multimodal_model
from parity import TOLERANCE, record, train_engine, train_on_stand_in

FAMILIES = ["qwen3_vl_moe", "gemma4"]
QUICK = [{"ep": 2, "zero": 3, "micro_batch": 1}, {"pp": 2}, {"tp": 2}]
OTHERS = [
    (2, False, {"zero": 0, "micro_batch": 2}),
    (2, False, {"zero": 1, "ep": 2, "micro_batch": 1}),
    (2, False, {"zero": 2, "micro_batch": 1, "recompute": True}),
    (2, True, {"zero": 3, "ep": 2}),
    (2, True, {"pp": 2}),
    (2, True, {"tp": 2, "ep": 2}),
    (2, False, {"pp": 2, "schedule": "zero-bubble"}),
    (2, False, {"pp": 2, "schedule": "interleaved"}),
    (4, False, {"pp": 2, "ep": 2, "zero": 3}),
    (4, False, {"pp": 2, "zero": 1}),
    (4, False, {"tp": 2, "ep": 4, "zero": 2}),
]


def in_one_process(make_model, batches, clip=None):
    model = make_model()
    return reference.train(model, reference.sgd(model), batches, clip, run=backward_whole)


def assert_equal_to_one_process(family, ranks, frozen, options):
    make_model, batches = partial(multimodal_model, family, frozen), mixed_batches(family)
    expected = in_one_process(make_model, batches, options.get("clip"))
    assert frozen != any(gradient.any() for name, gradient in expected[0].gradients.items() if ".vis" in name)
    for steps in on_ranks(train_engine, ranks, make_model, batches, options | {"balance": "none"}):
        reference.assert_equal_steps(steps, expected)


@pytest.mark.parametrize("options", QUICK, ids=str)
@pytest.mark.parametrize("family", if_installed(*FAMILIES))
@pytest.mark.sweep(3)
def test_mixed_batches_equal_one_process(family, options):
    assert_equal_to_one_process(family, 2, False, options)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "frozen", "options"), OTHERS, ids=str)
@pytest.mark.parametrize("family", if_installed(*FAMILIES))
def test_other_layouts_and_frozen_towers(family, ranks, frozen, options):
    assert_equal_to_one_process(family, ranks, frozen, options)


@pytest.mark.slow
@pytest.mark.parametrize("options", QUICK, ids=str)
@pytest.mark.parametrize("family", if_installed("qwen3_5_moe"))
def test_a_model_with_linear_attention(family, options):
    # Unclipped, this model's run is chaotic: one bit of a weight moves the fourth step's gradients by 1%.
    assert_equal_to_one_process(family, 2, False, options | {"clip": 1.0})


def _with_causal_masks(family):
    """The stand-in loses track of devices within vmap, with which Gemma lets an image's tokens see each other."""
    model = multimodal_model(family)
    model.config.text_config.use_bidirectional_attention = None
    return model


@pytest.mark.slow
@pytest.mark.parametrize("options", QUICK[:2], ids=str)
@pytest.mark.parametrize("family", if_installed(*FAMILIES))
def test_the_cuda_path_in_bf16(family, options):
    make_model, batches = partial(_with_causal_masks, family), mixed_batches(family)[:1]
    options = options | {"balance": "none", "precision": "bf16"}
    results, collectives = zip(*on_ranks(train_on_stand_in, 2, make_model, batches, options), strict=True)
    assert replay(collectives) > 0
    assert results[0][0].loss == pytest.approx(in_one_process(make_model, batches)[0].loss, rel=TOLERANCE["bf16"])


def _only_the_tower_learns(family):
    model = multimodal_model(family)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("language_model" not in name and "lm_head" not in name)
    return model


@pytest.mark.sweep(8)
@pytest.mark.parametrize("options", [*QUICK, {"ep": 2, "zero": 1}], ids=str)
@pytest.mark.parametrize("family", if_installed(*FAMILIES))
def test_a_tower_learns_under_a_frozen_language_model(family, options):
    make_model, batches = partial(_only_the_tower_learns, family), mixed_batches(family)
    steps = on_ranks(train_engine, 2, make_model, batches, options | {"balance": "none"})[0]
    reference.assert_equal_steps(steps, in_one_process(make_model, batches))


def test_positions_with_three_axes_are_cut_by_row():
    make_model, batch = partial(multimodal_model, FAMILIES[0]), mixed_batches(FAMILIES[0])[0]
    batch["position_ids"] = torch.randint(20, (3, *batch["input_ids"].shape))
    steps = on_ranks(train_engine, 2, make_model, [batch], {"balance": "none"})[0]
    reference.assert_equal_steps(steps, in_one_process(make_model, [batch]))


def _with_own_rows(family, sizes):
    model = multimodal_model(family)
    engine = sennit.parallelize(model, reference.sgd(model), zero=3, balance="none")
    whole = image_batch(family, sizes, seed=0)
    mine = {key: value[engine.rank, None] for key, value in whole.items() if value.shape == whole["labels"].shape}
    return record(engine, [whole | mine if sizes[engine.rank] else mine], local=True)


def test_only_one_rank_passes_an_image():
    family, sizes = FAMILIES[0], [[], [(2, 2)]]
    expected = in_one_process(partial(multimodal_model, family), [image_batch(family, sizes, seed=0)])
    reference.assert_equal_steps(on_ranks(_with_own_rows, 2, family, sizes)[0], expected)


def _refusals():
    model, messages = multimodal_model(FAMILIES[0]), []
    engine, good = sennit.parallelize(model, reference.sgd(model)), mixed_batches(FAMILIES[0])[0]
    text_model = tiny_model("llama")
    text_engine = sennit.parallelize(text_model, reference.sgd(text_model))
    cut = good["input_ids"].clone()
    cut[4, int((cut[4] == IMAGE).nonzero()[-1])] = 5
    for taker, batch in [
        (engine, good | {"input_ids": cut}),
        (engine, good | {"pixel_values": good["pixel_values"][1:]}),
        (engine, {key: value for key, value in good.items() if key != "mm_token_type_ids"}),
        (text_engine, ragged_batch(2, 4) | {"pixel_values": torch.ones(2, 3)}),
    ]:
        with pytest.raises(sennit.DataError) as caught:
            taker.step(batch)
        messages.append(str(caught.value))
    return messages, engine.predict(good).shape[:2] == good["input_ids"].shape


def test_images_that_do_not_fit_stop_every_rank():
    for messages, goes_on in on_ranks(_refusals, 2):
        causes = "need [2, 4, 6] image tokens", "pixel_values has 47", "no mm_token_type_ids", "reads no images"
        assert [cause in message for cause, message in zip(causes, messages, strict=True)] == [True] * 4
        assert goes_on
