"""Counts one step of a case, on the stand-in GPU, with the other ranks faked."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import hollow
import torch
import torch.distributed as dist
import transformers
import triton
from ledger import Ledger
from torch.testing._internal.distributed.fake_pg import FakeStore

import sennit
from prefix_jobs import JOBS
from sennit.kernels import attention, branch_attention
from sennit.kernels.dequantize.formats import QuantFormat
from sennit.losses.preference import PreferenceLoss, count_pairs
from sennit.model.lora import add_lora
from sennit.model.quantizing import format_like
from sennit.optim import LeanAdamW, Muon
from sennit.optim.muon import hidden_matrices
from sennit.parallel import blueprint
from stand_in import StandIn

LAYERS, LENGTH, ROWS_FOR_A_RANK = 48, 4096, 4
SHIPPED = {
    "mxfp4": QuantFormat("mxfp4", 0, 0, block=32, scale_type="float8_e8m0fnu"),
    "int4": QuantFormat("int4", 0, 0, block=32, scale_type="bfloat16"),
    "fp8": QuantFormat("fp8", 0, 0, block=128),
}


@dataclass(frozen=True)
class Case:
    options: dict = field(default_factory=dict)
    ranks: int = 1
    lora_rank: int | None = None
    optimizer: str = "adamw"
    ships_in: str | None = None
    dpo: bool = False
    job: str | None = None
    """One of `prefix_jobs`, in place of rows that share nothing."""
    capability: tuple[int, int] = (9, 0)
    target: int | None = None

    def but(self, target: int | None = None, **options) -> "Case":
        return replace(self, target=target, options=self.options | options)

    def keywords(self) -> dict:
        return {"precision": "bf16", "micro_batch": 1, "clip": 1.0, "kernels": "triton"} | self.options


def config(layers: int) -> transformers.Qwen3MoeConfig:
    """Qwen3-30B-A3B's."""
    return transformers.Qwen3MoeConfig(
        num_hidden_layers=layers,
        vocab_size=151_936,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        max_position_embeddings=40_960,
        tie_word_embeddings=False,
    )


def count(case: Case, layers: int) -> dict:
    """Of the second step, since the first makes the optimizer's state."""
    if case.ranks > 1:
        dist.init_process_group("fake", rank=0, world_size=case.ranks, store=FakeStore())
    ids = torch.randint(1000, (ROWS_FOR_A_RANK * case.ranks, LENGTH))
    batch = {"input_ids": ids, "labels": ids} | ({"reference_log_probs": torch.zeros(len(ids))} if case.dpo else {})
    if case.job:
        batch = JOBS[case.job].batch(case.ranks * (1 if case.job == "chats" else 8), 1000)
    gpu = StandIn(case.capability)
    ledgers = [Ledger(gpu, case.ranks)]
    with ExitStack() as stack:
        for owner, name, value in _patches(case, ledgers):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(hollow.Hollow())
        model = transformers.AutoModelForCausalLM.from_config(config(layers), dtype=torch.bfloat16)
        model = (add_lora(model, case.lora_rank) if case.lora_rank else model).train()
        losses = {"token_loss_fn": PreferenceLoss(0.1, "sigmoid"), "count_fn": count_pairs} if case.dpo else {}
        stack.enter_context(gpu)
        engine = sennit.parallelize(model, _optimizer(model, case.optimizer), **losses, **case.keywords())
        engine.step(batch)
        gpu.reset()
        ledgers[0] = ledger = Ledger(gpu, case.ranks)
        with ledger:
            if case.dpo:
                engine.log_probs(batch)  # The reference's, as in a first epoch.
            assert not engine.step(batch).skipped
    totals = {"launches": ledger.launches, "waits": len(gpu.waits), "peak": gpu.peak_bytes}
    return {"seconds": ledger.seconds, "calls": ledger.calls, "totals": totals}


def _optimizer(model, name: str) -> torch.optim.Optimizer:
    trained = [each for each in model.parameters() if each.requires_grad]
    if name == "muon":
        matrices = hidden_matrices(model)
        others = [each for each in trained if each not in matrices]
        return Muon([{"params": list(matrices)}, {"params": others, "use_muon": False}])
    return (LeanAdamW if name == "lean-adamw" else torch.optim.AdamW)(trained)


def _patches(case: Case, ledgers: list[Ledger]):
    def launch(kernel, *args, grid, warmup, **kwargs):
        ledgers[0].triton_launch(kernel, dict(zip(kernel.arg_names, args, strict=False)) | kwargs)

    def all_to_all(*args, start=dist.all_to_all_single, **kwargs):
        is_waited_for = start(*args, **kwargs) is None
        work = ledgers[0].all_to_all()
        return work.wait() if is_waited_for else work

    def gather_objects(gathered, mine, group=None):
        gathered[:] = [mine] * len(gathered)

    def new_group(*args, backend=None, make=dist.new_group, **kwargs):
        return make(*args, **kwargs)

    def resize(storage, size, real=torch.UntypedStorage.resize_):
        return storage if getattr(storage, "is_hollow", False) else real(storage, size)

    class Varlen(torch.autograd.Function):
        """The stand-in computes it through one mask over all documents, which would count far too much."""

        @staticmethod
        def forward(ctx, query, key, value, lengths, key_lengths, _pattern):
            pairs = sum(own * (keys - own / 2) for own, keys in zip(lengths, key_lengths, strict=True))
            ctx.flops, ctx.moved = 4 * query.shape[1:].numel() * pairs, 2 * (query.nbytes + key.nbytes)
            ctx.save_for_backward(query, key, value)
            ledgers[0].note("varlen attention", ctx.flops, ctx.moved)
            return torch.empty_like(query)

        @staticmethod
        def backward(ctx, _gradient):
            ledgers[0].note("varlen attention backward", 2.5 * ctx.flops, 2 * ctx.moved)
            return *map(torch.empty_like, ctx.saved_tensors), None, None, None

    yield attention, "attend_varlen", Varlen.apply
    yield branch_attention, "attend_varlen", Varlen.apply
    yield triton.JITFunction, "run", launch
    yield dist, "all_to_all_single", all_to_all
    yield dist, "all_gather_object", gather_objects
    yield dist, "new_group", new_group
    yield torch.UntypedStorage, "resize_", resize
    if case.job:
        # Its passes are longer, and the tensors that say where their tokens go must keep their values.
        yield hollow, "LARGE", 2**20
    if case.ships_in:
        choose, shipped = blueprint.choose_formats, partial(format_like, SHIPPED[case.ships_in])
        yield blueprint, "choose_formats", lambda model, weights, *_: choose(model, weights, None, shipped)
        # The model has no files to read the codes from, and their values do not matter.
        yield sennit.kernels.dequantize.formats.QuantizedStack, "__setitem__", lambda *_: None
