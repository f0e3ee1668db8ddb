"""Opening a tiny model of 61 layers and 256 experts beside `from_pretrained`, and a rank's memory while it loads.

Run `python benchmarks/loading.py`. It exits with 1 if it misses a target.
"""

import gc
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import sennit
from sennit.core.launch import run_ranks

TIME_TARGET, LAYERS = 2.0, 4
COMMON = {"vocab_size": 512, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
MANY = {"num_hidden_layers": 61, "num_experts": 256, "hidden_size": 16, "moe_intermediate_size": 8}
WIDE = {"num_hidden_layers": LAYERS, "num_experts": 32, "hidden_size": 512, "moe_intermediate_size": 512}


def save(folder: Path, sizes: dict[str, int]) -> Path:
    transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**COMMON, **sizes)).bfloat16().save_pretrained(folder)
    return folder


def load(folder: Path, **options: int) -> sennit.Engine:
    model = sennit.open_model(folder)
    return sennit.parallelize(model, torch.optim.SGD(model.parameters()), **options)


def resident(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(name))


def weigh(warm_up: Path, folder: Path) -> tuple[int, int]:
    """How far the resident memory rises, and the rank's share of the weights."""
    load(warm_up, ep=2)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    weights = load(folder, ep=2).rank_state.weights
    return resident("VmHWM") - before, sum(weight.master.nbytes for weight in weights)


def main() -> int:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        small, many = save(Path(name, "small"), MANY | {"num_hidden_layers": 1}), save(Path(name, "many"), MANY)
        seconds = []
        for way in (load, transformers.AutoModelForCausalLM.from_pretrained):
            way(small)
            gc.collect()
            start = time.perf_counter()
            way(many)
            seconds.append(time.perf_counter() - start)
        wide = save(Path(name, "wide"), WIDE)
        rise, share = max(run_ranks(weigh, 2, small, wide))
        layer = (wide / "model.safetensors").stat().st_size / LAYERS
    print(f"open_model and parallelize take {seconds[0]:.1f} s, and from_pretrained {seconds[1]:.1f} s.")
    print(f"A rank's memory rises by {rise >> 20} MiB. Its share is {share >> 20}, and a layer {layer / 2**20:.0f}.")
    return int(seconds[0] > TIME_TARGET * seconds[1] or rise > share + layer)


if __name__ == "__main__":
    sys.exit(main())
