"""compile=True in each kind of layout, on batches of changing shapes."""

import pytest

from compile_cases import assert_compiled_parity
from families import deep, ragged_batch, tiny_model

pytestmark = pytest.mark.slow


def test_tensor_parallel():
    assert_compiled_parity(deep("qwen3_moe", 2), 2, tp=2, ep=2, recompute=True)


def test_a_pipeline_that_recomputes_after_the_shape_has_changed():
    """The last micro-batch is shorter, and runs forward before the first runs backward."""
    options = {"pp": 2, "schedule": "gpipe", "micro_batch": 3, "recompute": True}
    assert_compiled_parity(deep("llama", 2), 2, [ragged_batch(5, 9)], **options)


def test_all_axes_at_once():
    assert_compiled_parity(deep("deepseek_v3", 2), 4, [ragged_batch(4, 9)], tp=2, pp=2, ep=2, zero=3)


def unlike_layers():
    model = tiny_model("llama", num_hidden_layers=4)
    model.model.layers[2].self_attn.scaling *= 3
    model.model.layers[3].mlp.up_proj.register_forward_hook(lambda _, __, output: output * 2)
    return model


def test_layers_of_one_class_keep_their_own_settings_and_hooks():
    assert_compiled_parity(unlike_layers, 2, [ragged_batch(4, 9)], zero=3)


def test_inductor():
    batches = [ragged_batch(4, length, seed=length) for length in (9, 6, 12)]
    assert_compiled_parity(deep("mixtral", 2), 2, batches, "inductor", ep=2, zero=3, recompute=True)
