"""What becomes of each of `TrainingArguments`: it is honoured, it has no bearing on the result, or it is refused."""

from dataclasses import MISSING, fields
from typing import Any

import torch
import transformers
from torch import nn

from sennit.core.world import World
from sennit.errors import OptionError

HONOURED = {
    *("output_dir", "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("num_train_epochs", "max_steps", "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    *("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("bf16", "fp16", "tf32", "gradient_checkpointing", "activation_checkpointing", "torch_compile", "use_cpu"),
    *("seed", "data_seed", "full_determinism", "train_sampling_strategy", "length_column_name", "ignore_data_skip"),
    *("remove_unused_columns", "label_names", "prediction_loss_only", "eval_strategy", "eval_steps", "eval_delay"),
    *("eval_on_start", "eval_do_concat_batches", "save_strategy", "save_steps", "save_total_limit"),
    *(
        "load_best_model_at_end",
        "metric_for_best_model",
        "greater_is_better",
        "restore_callback_states_from_checkpoint",
    ),
    *("report_to", "run_name", "project", "disable_tqdm"),
}
# These tune engines that Sennit replaces, or are there for the user's own script to read.
WITHOUT_BEARING = {
    *(
        "gradient_checkpointing_kwargs",
        "activation_checkpointing_kwargs",
        "torch_compile_backend",
        "torch_compile_mode",
    ),
    *("use_cache", "torch_empty_cache_steps", "eval_accumulation_steps", "eval_use_gather_object", "local_rank"),
    *("skip_memory_metrics", "fsdp_config", "liger_kernel_config", "resume_from_checkpoint"),
}
EITHER_BY_PREFIX = ("dataloader_", "logging_", "log_", "trackio_", "hub_", "ddp_", "do_")
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
ADVICE = {
    "deepspeed": "Pass zero= and offload= to the Trainer.",
    "fsdp": "Pass zero= to the Trainer.",
    "parallelism_config": "Pass ep=, tp=, pp= and cp= to the Trainer.",
    "label_smoothing_factor": "Pass a loss_fn= that smooths to the Trainer.",
    "use_liger_kernel": "Leave it out: the loss and the experts are fused already.",
    "push_to_hub": "Upload the folder that save_model writes.",
    "optim": f"Use {', '.join(OPTIMIZERS)}, or pass optimizers=(sennit.optim.LeanAdamW(...), None).",
}


def refuse_unsupported(args: Any) -> None:
    """An argument that a later transformers adds is refused too, unless it has its default."""
    unusual = {
        "optim": args.optim not in OPTIMIZERS,
        "train_sampling_strategy": args.train_sampling_strategy not in ("random", "sequential", "group_by_length"),
        "dataloader_in_order": not getattr(args, "dataloader_in_order", True),
        "accelerator_config": args.accelerator_config != type(args.accelerator_config)(),
    }
    for field in fields(transformers.TrainingArguments):
        value = getattr(args, field.name)
        default = None if field.default is MISSING else field.default
        is_known = field.name in HONOURED | WITHOUT_BEARING or field.name.startswith(EITHER_BY_PREFIX)
        if unusual.get(field.name, not is_known and (value or None) != (default or None)):
            advice = ADVICE.get(field.name, "Leave it at its default.")
            raise OptionError(
                f"Sennit's Trainer cannot honour {field.name}={getattr(value, 'value', value)!r}. {advice}"
            )
    if args.n_gpu > 1:
        raise OptionError(f"This process sees {args.n_gpu} GPUs. Start it with torchrun --nproc-per-node {args.n_gpu}.")
    if args.use_cpu and World.expects_gpus():
        raise OptionError("use_cpu=True, but Sennit takes a GPU if it sees one. Set CUDA_VISIBLE_DEVICES to nothing.")


def engine_options(args: Any, model: nn.Module) -> dict[str, Any]:
    is_bf16 = args.bf16 or getattr(model, "dtype", None) == torch.bfloat16
    return {
        "precision": "fp16" if args.fp16 else "bf16" if is_bf16 else "fp32",
        "micro_batch": args.per_device_train_batch_size,
        "clip": args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
        "recompute": bool(args.gradient_checkpointing),
        "compile": bool(args.torch_compile),
    }


def build_optimizer(args: Any, model: nn.Module, kind_and_settings: Any) -> torch.optim.Optimizer:
    kind, settings = kind_and_settings or transformers.Trainer.get_optimizer_cls_and_kwargs(args)
    decaying = set(transformers.Trainer.get_decay_parameter_names(None, model))
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    groups = [
        {"params": [each for name, each in trainable.items() if (name in decaying) == decays], "weight_decay": decay}
        for decays, decay in ((True, args.weight_decay), (False, 0.0))
    ]
    return kind(groups, **settings)
