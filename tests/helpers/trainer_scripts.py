"""Draws scripts for transformers' and TRL's trainers, and runs each under the stock class and under ours."""

import itertools
import random
import shutil
import warnings
from collections import defaultdict
from dataclasses import dataclass, field

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl

import reference
import sennit
from data_cases import byte_tokenizer
from families import BALANCED, randomise, tiny_config
from runs import weights
from sennit.compat import trl as our_trl
from sennit.compat.transformers import Trainer

RANKS = 2
WORDS = ["knot", "sail", "mast", "keel", "helm", "tide", "port", "rope", "deck", "hull", "oar", "buoy", "wind"]
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<e>"
    "{% endgeneration %}{% else %}{{ m.content }}<e>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
LAYOUTS = [{}, {"zero": 0}, {"zero": 3}, {"ep": 2}, {"ep": 2, "zero": 3}, {"tp": 2}, {"pp": 2}, {"cp": 2}]
COMPARED = (
    *("loss", "grad_norm", "learning_rate", "train_loss", "total_flos", "num_input_tokens_seen", "eval_loss"),
    *("eval_accuracy", "num_tokens", "rewards/margins", "rewards/chosen", "logps/rejected", "eval_rewards/margins"),
)


@dataclass
class Script:
    kind: str
    family: str
    form: str
    layout: dict
    arguments: dict
    callbacks: list = field(default_factory=list)
    afterwards: list = field(default_factory=list)
    is_stream: bool = False
    has_lora: bool = False
    has_balance_term: bool = False
    has_loss_function: bool = False

    @property
    def refusal(self):
        """What the error must name, for a script that cannot be honoured."""
        reads_output = self.has_loss_function or self.arguments.get("label_smoothing_factor")
        if "cp" in self.layout and (reads_output or self.kind == "classifier"):
            return "cp=2"
        if reads_output and self.has_balance_term and "pp" in self.layout:
            return "pp=2"
        if "zeroes gradients" in self.callbacks:
            return "gradient of"
        return "export" if {"merge", "state_dict"} & set(self.afterwards) else None


def draw(seed):
    chance = random.Random(seed)

    def maybe(share=0.25):
        return chance.random() < share

    kind = chance.choice(["causal", "causal", "classifier", "sft", "sft", "dpo"])
    family = chance.choice(["mixtral", "qwen3_moe", "llama"])
    forms = {
        "causal": ["padded", "flattened", "masked prompts", "list"],
        "classifier": ["padded"],
        "sft": ["text", "chat", "assistant only", "prompt and completion", "packed", "padding free"],
        "dpo": ["text", "chat"],
    }
    layout = chance.choice([each for each in LAYOUTS if family != "llama" or "ep" not in each])
    arguments = {
        "per_device_train_batch_size": chance.choice([1, 2, 3]),
        "per_device_eval_batch_size": chance.choice([2, 3]),
        "gradient_accumulation_steps": chance.choice([1, 2]),
        "lr_scheduler_type": chance.choice(["linear", "cosine", "constant_with_warmup"]),
        "warmup_steps": chance.choice([0, 1]),
        "weight_decay": chance.choice([0, 0.1]),
        "max_grad_norm": chance.choice([0, 0.3, 1]),
        "optim": chance.choice(["adamw_torch", "adamw_torch_fused", "sgd"]),
        "logging_steps": chance.choice([1, 1, 2]),
        "seed": chance.randrange(100),
        "dataloader_drop_last": maybe(),
        "gradient_checkpointing": maybe(),
        "include_num_input_tokens_seen": chance.choice(["no", "all", "non_padding"]),
        "train_sampling_strategy": chance.choice(["random", "random", "sequential"]),
    }
    arguments |= chance.choice([{"max_steps": 3}, {"max_steps": 5}, {"num_train_epochs": 1}, {"num_train_epochs": 1.5}])
    arguments |= {"data_seed": 7} if maybe() else {}
    strategy = chance.choice(["steps", "epoch"])
    arguments |= {"save_strategy": strategy, "save_steps": 2, "eval_steps": 2}
    script = Script(kind, family, chance.choice(forms[kind]), layout, arguments)
    if maybe(0.6):
        arguments |= {"eval_strategy": strategy, "eval_on_start": maybe(), "load_best_model_at_end": maybe(0.4)}
    if kind == "causal" and maybe(0.2):
        arguments["train_sampling_strategy"] = "group_by_length"
    if script.form != "list" and maybe(0.2):
        script.is_stream = True
        arguments["max_steps"] = 2
    script.has_lora = maybe(0.3)
    script.has_balance_term = family != "llama" and kind != "classifier" and maybe(0.5)
    if kind in ("causal", "classifier") or (kind == "sft" and maybe(0.5)):
        script.has_loss_function = maybe(0.15)
        arguments |= {"label_smoothing_factor": 0.1} if not script.has_loss_function and maybe(0.1) else {}
    if kind == "sft":
        arguments["max_length"] = chance.choice([48, 256])
        arguments |= {"loss_type": "dft"} if not script.has_loss_function and maybe(0.15) else {}
    if kind == "dpo":
        arguments["loss_type"] = chance.choice([["sigmoid"], ["ipo"], ["hinge", "sft"], ["aot"], ["apo_zero"]])
        arguments |= {"beta": chance.choice([0.1, 0.5]), "ld_alpha": chance.choice([None, 0.5])}
        arguments["precompute_ref_log_probs"] = not script.is_stream and maybe()
    callbacks = ["stops on rank 0", "freezes a layer", "asks for a save", "halves the rate"]
    script.callbacks = [name for name in callbacks if maybe(0.2)] + ["zeroes gradients"] * maybe(0.04)
    afterwards = ["train again", "extend", "move and resume", "evaluate", "predict", "save_pretrained"]
    script.afterwards = [name for name in afterwards if maybe(0.25)]
    script.afterwards += ["merge" if script.has_lora else "state_dict"] * maybe(0.05)
    return script


def tokenizer():
    made = byte_tokenizer(TEMPLATE)
    made.pad_token = "<e>"
    return made


def write_model(script, folder):
    """A classifier's padding is not the token 0."""
    text = tokenizer()
    settings = {"vocab_size": len(text), "pad_token_id": text.pad_token_id, "max_position_embeddings": 512}
    settings |= {"eos_token_id": text.eos_token_id, "bos_token_id": None, "router_aux_loss_coef": 0.0}
    config = tiny_config(script.family, **settings | (BALANCED if script.has_balance_term else {}))
    if script.kind in ("sft", "dpo"):
        config.output_router_logits = False  # As models ship. TRL adds the term anyway.
    torch.manual_seed(0)
    randomise(auto_class(script).from_config(config)).save_pretrained(folder)
    text.save_pretrained(folder)


def auto_class(script):
    if script.kind == "classifier":
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForCausalLM


def example(script, number):
    word = WORDS[number % len(WORDS)]
    question, answer = f"{number}: a {word}?", f" Aye{f', {word}' * (number % 4)}."
    asked, said = [{"role": "user", "content": question}], [{"role": "assistant", "content": answer}]
    if script.kind == "dpo" and script.form == "chat":
        return {
            "prompt": asked,
            "chosen": said,
            "rejected": [{"role": "assistant", "content": " No" * (1 + number % 3)}],
        }
    if script.kind == "dpo":
        return {"prompt": question, "chosen": answer, "rejected": " No" * (1 + number % 3)}
    if script.kind == "sft" and script.form in ("chat", "assistant only"):
        return {"messages": asked + said}
    if script.kind == "sft" and script.form == "prompt and completion":
        return {"prompt": question, "completion": answer}
    if script.kind == "sft":
        return {"text": question + answer}
    ids = [3 + byte for byte in (question + answer).encode()]
    if script.kind == "classifier":
        return {"input_ids": ids, "label": number % 2}
    # Some rows then have nothing to learn.
    learned = 0 if script.form != "masked prompts" else len(ids) if number % 5 == 0 else len(question)
    return {"input_ids": ids, "labels": [-100] * learned + ids[learned:], "source": "unused"}


def data(script, numbers, may_stream=False):
    rows = [example(script, number) for number in numbers]
    if script.form == "list":
        return rows
    table = datasets.Dataset.from_list(rows)
    return table.to_iterable_dataset() if may_stream and script.is_stream else table


class Callback(transformers.TrainerCallback):
    def __init__(self, script, events):
        self.does, self.events = script.callbacks, events

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda args, state, control, **details: self.meet(name, state, control, **details)
        return super().__getattribute__(name)

    def meet(self, event, state, control, model=None, optimizer=None, **_):
        # One process has a substep for each batch, and ranks have one for each round of batches.
        if event != "on_substep_end":
            self.events.append((event, state.global_step))
        if event == "on_step_end" and state.global_step == 1:
            control.should_save |= "asks for a save" in self.does and state.is_world_process_zero
            for name, parameter in model.named_parameters():
                if "freezes a layer" in self.does and ".layers.0." in name:
                    parameter.requires_grad = False
        if event == "on_step_end" and state.global_step == 3 and "stops on rank 0" in self.does:
            control.should_training_stop |= state.is_world_process_zero
        if event == "on_step_begin" and state.global_step == 1 and "halves the rate" in self.does:
            for group in optimizer.param_groups:
                group["lr"] /= 2
        if event == "on_pre_optimizer_step" and "zeroes gradients" in self.does and state.is_world_process_zero:
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.zero_()


def squared_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits if labels.ndim == 1 else outputs.logits[:, :-1].flatten(0, 1)
    losses = F.cross_entropy(logits, labels if labels.ndim == 1 else labels[:, 1:].flatten(), reduction="none")
    return losses.square().sum() / (7 if num_items_in_batch is None else num_items_in_batch.clamp(min=1))


def choose(logits, _labels):
    """With a balance term, transformers gives that first."""
    return (logits[1] if isinstance(logits, tuple) else logits).argmax(-1)


def accuracy(prediction):
    chosen, labels = prediction.predictions, prediction.label_ids
    if labels.ndim == 2:
        chosen, labels = chosen[:, :-1], labels[:, 1:]
    return {"accuracy": (chosen == labels)[labels != -100].mean()}


def make_trainer(script, source, out, is_ours, record):
    arguments = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": "none", "adam_epsilon": 1e-4}
    arguments |= {"learning_rate": 1e-2} | script.arguments
    arguments["gradient_accumulation_steps"] *= 1 if is_ours else RANKS
    keywords = {
        "train_dataset": data(script, range(13 if not script.is_stream else 60), may_stream=True),
        "eval_dataset": data(script, range(101, 108)),
        "callbacks": [Callback(script, record["events"])],
        **(script.layout if is_ours else {}),
    }
    keywords |= {"compute_loss_func": squared_loss} if script.has_loss_function else {}
    task = "SEQ_CLS" if script.kind == "classifier" else "CAUSAL_LM"
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type=task) if script.has_lora else None
    if script.kind in ("sft", "dpo"):
        by_form = {
            "assistant only": {"assistant_only_loss": True},
            "packed": {"packing": True},
            "padding free": {"padding_free": True, "max_length": None},
        }
        config = (trl.SFTConfig if script.kind == "sft" else trl.DPOConfig)(
            out, **arguments | by_form.get(script.form, {})
        )
        kind = getattr(our_trl if is_ours else trl, f"{script.kind.upper()}Trainer")
        # A named model's adapter starts from other random numbers than peft's own.
        model = auto_class(script).from_pretrained(source) if lora else str(source)
        return kind(model, args=config, peft_config=lora, **keywords)
    transformers.set_seed(0)
    model, text = auto_class(script).from_pretrained(source), tokenizer()
    if script.form == "flattened":
        keywords["data_collator"] = transformers.DataCollatorWithFlattening()
    elif script.kind == "causal":
        keywords["data_collator"] = transformers.DataCollatorForSeq2Seq(text)
    return (Trainer if is_ours else transformers.Trainer)(
        peft.get_peft_model(model, lora) if lora else model,
        transformers.TrainingArguments(out, **arguments),
        processing_class=text,
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=choose,
        **keywords,
    )


def watch_rows(trainer, is_ours, record):
    step = trainer.training_step

    def noting(model, inputs, num_items):
        for batch in inputs.mine.values() if is_ours else [inputs]:
            record["rows"][len(record["history"]), trainer.state.global_step].add(str(batch["input_ids"].tolist()))
        return step(model, inputs, num_items)

    trainer.training_step = noting


def as_documented(trainer):
    """Gives the stock trainer the differences that docs/trainer.md lists, where they would show here."""
    step = trainer.training_step
    model = trainer.model.get_base_model() if hasattr(trainer.model, "peft_config") else trainer.model
    weight = getattr(model, "router_aux_loss_coef", 0)

    def with_mean_balance_term(*arguments):
        model.router_aux_loss_coef = weight / trainer.current_gradient_accumulation_steps
        try:
            return step(*arguments)
        finally:
            model.router_aux_loss_coef = weight

    def load(folder, _=None):
        model.load_state_dict(type(model).from_pretrained(folder).state_dict())

    trainer.training_step = with_mean_balance_term
    if model is trainer.model:
        # transformers saves some families' experts under other names, and does not load those back.
        trainer._load_from_checkpoint = lambda folder: with_same_generator(load, folder)
        trainer._load_best_model = lambda: with_same_generator(load, trainer.state.best_model_checkpoint)


def with_same_generator(function, *arguments):
    with torch.random.fork_rng():
        function(*arguments)


def run(script, source, folder, is_ours):
    """What the script has seen and made, or the text of the error that refused it."""
    record = {"events": [], "rows": defaultdict(set), "history": [], "results": []}
    barrier = torch.distributed.barrier if is_ours else lambda: None
    leads = not is_ours or torch.distributed.get_rank() == 0

    def start(out):
        trainer = make_trainer(script, source, str(out), is_ours, record)
        watch_rows(trainer, is_ours, record)
        if not is_ours:
            as_documented(trainer)
        return trainer

    def train(**keywords):
        trainer.train(**keywords)
        record["history"].append([dict(line) for line in trainer.state.log_history])

    try:
        with warnings.catch_warnings(action="ignore"):
            trainer = start(out := folder / "run")
            train()
            for call in script.afterwards:
                if call == "train again":
                    train()
                elif call == "extend":
                    trainer.args.max_steps = trainer.state.global_step + 2
                    train(resume_from_checkpoint=True)
                elif call == "move and resume":
                    barrier()
                    if leads:
                        shutil.copytree(out, folder / "moved")
                    barrier()
                    steps, trainer = trainer.state.global_step, start(folder / "moved")
                    trainer.args.max_steps = steps + 2
                    train(resume_from_checkpoint=True)
                elif call == "evaluate":
                    record["results"].append(trainer.evaluate(metric_key_prefix="again")["again_loss"])
                elif call == "predict" and script.kind in ("causal", "classifier"):
                    output = trainer.predict(data(script, range(201, 206)))
                    record["results"] += [output.metrics["test_loss"], output.metrics["test_accuracy"]]
                elif call == "merge":
                    trainer.model.merge_and_unload()
                elif call == "state_dict":
                    trainer.model.state_dict()
            save = trainer.model.save_pretrained if "save_pretrained" in script.afterwards else trainer.save_model
            save(str(folder / "saved"))
    except sennit.SennitError as error:
        return str(error)
    return record


def run_ours(scripts, folder):
    return [run(script, folder / f"{n}/model", folder / f"{n}/ours", is_ours=True) for n, script in enumerate(scripts)]


def assert_same(script, folder, by_rank):
    if script.refusal:
        assert all(isinstance(outcome, str) and script.refusal in outcome for outcome in by_rank), by_rank
        return
    assert not any(isinstance(outcome, str) for outcome in by_rank), by_rank
    expected = run(script, folder / "model", folder / "stock", is_ours=False)
    rows = {key: set().union(*(each["rows"].get(key, ()) for each in by_rank)) for key in by_rank[0]["rows"]}
    assert rows == expected["rows"]
    for ours in by_rank:
        assert ours["events"] == expected["events"]
        assert ours["results"] == pytest.approx(expected["results"], rel=2e-4)
        for history, theirs in zip(ours["history"], expected["history"], strict=True):
            for (line, their_line), name in itertools.product(zip(history, theirs, strict=True), COMPARED):
                assert (name in line) == (name in their_line), (name, line, their_line)
                if name in line:
                    close = pytest.approx(their_line[name], rel=2e-4, abs=1e-5, nan_ok=True)
                    assert line[name] == close, (name, line, their_line)
    saved, theirs = (dict(sorted(weights(folder / side / "saved").items())) for side in ("ours", "stock"))
    reference.assert_equal_tensors(saved, theirs)
