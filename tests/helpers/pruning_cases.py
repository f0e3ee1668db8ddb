"""Runs `sennit prune` on tiny models, and works out with stock transformers alone what it should give."""

import json
import random

import torch
import transformers

from data_cases import byte_tokenizer
from families import tiny_model

PROMPT = "Tie: "
"""Its tokens are scored on, and have no loss."""
WORDS = ["reef", "knot", "Bowline", "42", "{x}", "splice,", "SHEET", "bend.", "naïve", "?"]


def texts(count, seed):
    """Of uneven lengths, so that rows have padding."""
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, 7))) for _ in range(count)]


SCORED, HELD_OUT = texts(7, seed=0), texts(3, seed=1)


def write_data(folder):
    for name, rows in (("scored", SCORED), ("held_out", HELD_OUT)):
        lines = (json.dumps({"prompt": PROMPT, "completion": row}) + "\n" for row in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return folder


def write_model(family, folder, **overrides):
    tiny_model(family, vocab_size=264, **overrides).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def prune_line(model, data, *flags):
    line = [
        "prune",
        model,
        data / "scored.jsonl",
        "--eval-data",
        data / "held_out.jsonl",
        "--cache-dir",
        data / "cache",
    ]
    return [*map(str, line), "--rendered", "--seq-len", "60", *map(str, flags)]


def record(folder):
    return json.loads((folder / "pruning.json").read_text())


def load_stock(folder):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    keywords = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    model, info = kind.from_pretrained(folder, **keywords)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    return model.eval()


def documents(rows):
    """Each alone, with no padding."""
    tokenizer = byte_tokenizer()
    return [torch.tensor([[*tokenizer(PROMPT + row).input_ids, tokenizer.eos_token_id]]) for row in rows]


@torch.no_grad()
def stock_loss(model):
    total = count = 0
    for ids in documents(HELD_OUT):
        logits = model(input_ids=ids, use_cache=False).logits[0, len(PROMPT) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[0, len(PROMPT) :], reduction="sum").item()
        count += len(logits)
    return total / count


@torch.no_grad()
def stock_scores(model):
    """By layer: each expert's mean of routing weight times output norm, and its tokens. One choice at a time."""
    found = {}

    def note(path, module, inputs):
        hidden, index, weights = inputs
        terms = found.setdefault(path, [[] for _ in module.down_proj])
        for token, experts, its_weights in zip(hidden, index, weights, strict=True):
            for expert, weight in zip(experts, its_weights, strict=True):
                output = module.forward(token[None], expert.view(1, 1), torch.ones(1, 1))
                terms[expert].append((weight * output.norm()).item())

    layers = [(path, module) for path, module in model.named_modules() if hasattr(module, "has_gate")]
    hooks = [module.register_forward_pre_hook(lambda *given, path=path: note(path, *given)) for path, module in layers]
    for ids in documents(SCORED):
        model(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return {
        path: ([sum(each) / max(1, len(each)) for each in terms], [len(each) for each in terms])
        for path, terms in found.items()
    }
