"""`recompute_keeps` changes what runs twice, and never the result."""

from collections import Counter
from functools import partial

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import reference
import sennit
from families import tiny_model
from packed import assert_documents_equal, packed_batch


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.runs = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.runs[operator.overloadpacket.__name__] += 1
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("keeps", "attention_runs", "router_runs"), [("input", 2, 2), ("attention", 1, 2), ("dense", 1, 1)]
)
def test_what_is_kept_is_computed_once(keeps, attention_runs, router_runs):
    model = tiny_model("mixtral", num_hidden_layers=1)
    engine = sennit.parallelize(model, reference.sgd(model), recompute=True, recompute_keeps=keeps)
    engine.step(packed_batch([4, 4]))
    with Counting() as counting:
        engine.step(packed_batch([4, 4]))
    assert counting.runs["_scaled_dot_product_flash_attention_for_cpu"] == attention_runs
    assert counting.runs["topk"] == router_runs


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_moe", {"recompute_keeps": "dense", "ep": 2, "zero": 3}),
        ("mixtral", {"recompute_keeps": "attention", "pp": 2, "schedule": "zero-bubble"}),
        ("deepseek_v3", {"recompute_keeps": "attention", "tp": 2, "ep": 2}),
        ("mixtral", {"recompute_keeps": "dense", "pp": 2, "balance": "none"}),
    ],
    ids=str,
)
@pytest.mark.sweep(4)
def test_equal_to_one_process(family, options):
    assert_documents_equal(partial(tiny_model, family), 2, **options)


def test_packed_documents_keep_their_attention():
    assert_documents_equal(partial(tiny_model, "gpt_oss"), 2, cp=2, recompute_keeps="attention")


def test_dense_is_refused_where_it_would_save_nothing():
    model = tiny_model("llama")
    with pytest.raises(sennit.ModelError, match="the model has none"):
        sennit.parallelize(model, reference.sgd(model), recompute_keeps="dense")
    with pytest.raises(sennit.OptionError, match="works on whole blocks"):
        sennit.parallelize(model, reference.sgd(model), recompute_keeps="dense", offload=["activations"])
