"""What becomes of each field of `TrainingArguments`: it is honoured, it is harmless, or it is refused.

Whatever is not listed here is refused unless it has its default, and so is whatever a later version adds.
"""

import logging
import os
from collections.abc import Collection
from dataclasses import MISSING, Field, fields
from typing import Any

import torch
import transformers
from torch import nn

from sennit.core.world import World
from sennit.errors import OptionError
from sennit.optim import LeanAdamW

log = logging.getLogger("sennit")

HONOURED = frozenset(
    """
    output_dir per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps num_train_epochs
    max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1
    adam_beta2 adam_epsilon max_grad_norm label_smoothing_factor bf16 fp16 tf32 gradient_checkpointing
    activation_checkpointing torch_compile use_cache use_cpu use_liger_kernel seed data_seed full_determinism
    train_sampling_strategy length_column_name ignore_data_skip remove_unused_columns label_names dataloader_drop_last
    dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_multiprocessing_context
    prediction_loss_only eval_strategy eval_steps eval_delay eval_on_start eval_do_concat_batches include_for_metrics
    save_strategy save_steps save_total_limit save_only_model enable_jit_checkpoint load_best_model_at_end
    metric_for_best_model greater_is_better restore_callback_states_from_checkpoint logging_strategy logging_steps
    logging_first_step logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica log_on_each_node
    disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
    skip_memory_metrics ddp_timeout ddp_backend accelerator_config
    """.split()  # noqa: SIM905
)
HARMLESS = frozenset(
    """
    gradient_checkpointing_kwargs activation_checkpointing_kwargs torch_compile_backend torch_compile_mode
    liger_kernel_config torch_empty_cache_steps eval_accumulation_steps eval_use_gather_object
    dataloader_persistent_workers ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
    fsdp_config local_rank hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision do_train
    do_eval do_predict resume_from_checkpoint
    """.split()  # noqa: SIM905
)
"""These tune what Sennit replaces, or only the user's own script reads them."""

AS_GIVEN = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
AS_ADAMW = ("paged_adamw_32bit", "adamw_apex_fused")
AS_LEAN_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit")
OPTIMIZERS = (*AS_GIVEN, *AS_ADAMW, *AS_LEAN_ADAMW)
SAMPLING = ("random", "sequential", "group_by_length")
IN_ACCELERATOR_CONFIG = ("dispatch_batches", "even_batches", "non_blocking", "use_seedable_sampler")
"""The last is honoured, and the others are harmless."""

ADVICE = {
    "deepspeed": "Pass zero= and offload= to the Trainer.",
    "fsdp": "Pass zero= to the Trainer.",
    "parallelism_config": "Pass ep=, tp=, pp= and cp= to the Trainer.",
    "push_to_hub": "Upload the folder that save_model writes.",
    "optim": f"Use {', '.join(OPTIMIZERS)}, or pass optimizers=.",
    "train_sampling_strategy": f"Use {', '.join(SAMPLING)}.",
    "accelerator_config": f"Of its settings, change only {', '.join(IN_ACCELERATOR_CONFIG)}.",
}


def library_fields(args: Any) -> list[Field[Any]]:
    """Without those that a script has added in a subclass, for itself."""
    kind = next(each for each in type(args).__mro__ if each.__module__.startswith(("transformers.", "trl.")))
    return list(fields(kind))


def refuse_unsupported(args: Any, also_known: Collection[str] = ()) -> None:
    usual_config = type(args.accelerator_config)().to_dict()
    changed = {name for name, value in args.accelerator_config.to_dict().items() if value != usual_config[name]}
    is_refused = {
        "optim": args.optim not in OPTIMIZERS,
        "train_sampling_strategy": args.train_sampling_strategy not in SAMPLING,
        "accelerator_config": not changed <= set(IN_ACCELERATOR_CONFIG),
    }
    refused = {}
    for field in library_fields(args):
        value = getattr(args, field.name)
        is_known = field.name in HONOURED or field.name in HARMLESS or field.name in also_known
        if is_refused.get(field.name, not is_known and not _is_default(field, value)):
            advice = ADVICE.get(field.name, "Leave it at its default.")
            if not also_known and not hasattr(transformers.TrainingArguments, field.name):
                advice = "For TRL's configs, use the trainers of sennit.compat.trl."
            refused[f"{field.name}={getattr(value, 'value', value)!r}"] = advice
    if refused:
        advice = " ".join(dict.fromkeys(refused.values()))
        raise OptionError(f"Sennit's Trainer cannot honour {', '.join(refused)}. {advice}")
    if args.n_gpu > 1:
        raise OptionError(f"This process sees {args.n_gpu} GPUs. Start it with torchrun --nproc-per-node {args.n_gpu}.")
    if args.use_cpu and World.expects_gpus():
        raise OptionError("use_cpu=True, but Sennit takes a GPU if it sees one. Set CUDA_VISIBLE_DEVICES to nothing.")


def _is_default(field: Field[Any], value: Any) -> bool:
    default = field.default_factory() if field.default_factory is not MISSING else field.default
    # The arguments turn some empty defaults into others, such as "" into [], and a name into a list of one.
    return value in (default, [default]) or (default in (None, "", False) and value in (None, "", False, [], {}))


def settle(args: Any) -> None:
    """Changes the arguments that transformers must not act on itself."""
    if args.use_liger_kernel:
        warn_on_rank_0("use_liger_kernel=True is met by Sennit's own fused kernels, and not by Liger's.")
        args.use_liger_kernel = False
    if args.world_size != World.expected_size() and not World.expects_gpus():
        # Unless it is told to use the CPU, accelerate takes each of several CPU ranks for the only one.
        args.use_cpu = True
        vars(args).pop("_setup_devices", None)
        args.device  # noqa: B018
    if args.world_size != World.expected_size():
        raise OptionError(
            f"accelerate sees {args.world_size} ranks, and there are {World.expected_size()}. Start the script with "
            "torchrun, and make its arguments after that."
        )


def replacement_optimizer(args: Any) -> tuple[type[torch.optim.Optimizer], dict[str, Any]] | None:
    """For the optimizers of other packages. None for PyTorch's own."""
    if args.optim in AS_GIVEN:
        return None
    name = getattr(args.optim, "value", args.optim)
    if args.optim_args:
        raise OptionError(f"Sennit's Trainer cannot honour optim_args with optim={name!r}. Leave them out.")
    settings = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if args.optim in AS_ADAMW:
        warn_on_rank_0(f"optim={name!r} runs as torch.optim.AdamW. To page its state, pass offload=['optimizer'].")
        return torch.optim.AdamW, settings
    warn_on_rank_0(f"optim={name!r} runs as sennit.optim.LeanAdamW, whose moments are in bf16.")
    return LeanAdamW, settings


def engine_options(args: Any, model: nn.Module) -> dict[str, Any]:
    is_bf16 = args.bf16 or getattr(model, "dtype", None) == torch.bfloat16
    return {
        "precision": "fp16" if args.fp16 else "bf16" if is_bf16 else "fp32",
        # The collator cuts the micro-batches. This only spares the engine its trials of how it may cut.
        "micro_batch": args.per_device_train_batch_size,
        "recompute": bool(getattr(args, "activation_checkpointing", None) or args.gradient_checkpointing),
        "compile": bool(args.torch_compile),
    }


def warn_on_rank_0(message: str) -> None:
    if int(os.environ.get("RANK", 0)) == 0:
        log.warning(message)
