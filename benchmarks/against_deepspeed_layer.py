"""`sennit.moe.MoE` beside DeepSpeed's layer, with the same experts, weights and capacity: memory and CPU time.

Run `make benchmark-deepspeed`. It exits with 1 if Sennit's is slower, needs more memory or gives another result.
"""

import itertools
import statistics
import sys
import time

import torch
import workloads
from layer import WARM_UP_ROUNDS, forward_backward, kept_bytes
from torch import nn

from sennit.moe import MoE

TOKENS, EXPERTS, HIDDEN, WIDTH, CAPACITY_FACTOR, ROUNDS = 4096, 64, 256, 512, 1.0, 21


class OutputOnly(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.layer(hidden)[0]


def make_layers(k: int) -> dict[str, nn.Module]:
    from deepspeed.moe.layer import MoE as DeepSpeedMoE

    def expert() -> nn.Module:
        return nn.Sequential(nn.Linear(HIDDEN, WIDTH), nn.GELU(), nn.Linear(WIDTH, HIDDEN))

    ours = MoE(HIDDEN, EXPERTS, k, expert=expert, capacity_factor=CAPACITY_FACTOR)
    theirs = DeepSpeedMoE(
        HIDDEN, expert(), EXPERTS, k=k, capacity_factor=CAPACITY_FACTOR, use_rts=False, top2_2nd_expert_sampling=False
    )
    theirs.deepspeed_moe.gate.wg.weight.data.copy_(ours.router.weight)
    theirs.deepspeed_moe.experts.deepspeed_experts.load_state_dict(ours.experts.state_dict())
    return {"DeepSpeed": OutputOnly(theirs), "Sennit": OutputOnly(ours)}


def peak_bytes(layer: nn.Module, hidden: torch.Tensor, to_output: torch.Tensor) -> int:
    """The most that the allocator holds in a forward and backward, above what it held before."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        forward_backward(layer, hidden, to_output)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def compare(k: int) -> bool:
    torch.manual_seed(0)
    layers = make_layers(k)
    hidden = torch.randn(1, TOKENS, HIDDEN, requires_grad=True)
    to_output = torch.randn_like(hidden)
    # The two drop the same number of choices but not the same ones, so only tokens that lost none can be compared.
    theirs, ours = (layer(hidden)[0].detach() for layer in layers.values())
    same = float(torch.isclose(ours, theirs, atol=1e-5).all(dim=1).float().mean())
    kept = [kept_bytes(layer, hidden) for layer in layers.values()]
    peaks = [peak_bytes(layer, hidden, to_output) for layer in layers.values()]
    times: dict[str, list[float]] = {label: [] for label in layers}
    for number in range(-WARM_UP_ROUNDS, ROUNDS):
        for label in sorted(layers, reverse=number % 2 == 0):
            start = time.process_time()
            forward_backward(layers[label], hidden, to_output)
            if number >= 0:
                times[label].append(1000 * (time.process_time() - start))
    for (label, own), saved, peak in zip(times.items(), kept, peaks, strict=True):
        timing = f"{statistics.median(own):.0f} ms ({min(own):.0f} to {max(own):.0f})"
        print(f"| {k} | {label} | {saved / 2**20:.1f} MiB | {peak / 2**20:.1f} MiB | {timing} |")
    speed = statistics.median(theirs / ours for theirs, ours in zip(*times.values(), strict=True))
    print(f"k={k}: Sennit is {speed:.2f} times as fast. {same:.0%} of tokens have the same output.", file=sys.stderr)
    return speed >= 1 and kept[1] < kept[0] and peaks[1] < peaks[0] and same > 0.7


def main() -> int:
    workloads.restart_with_a_steady_allocator()
    print("| k | layer | kept for backward | peak | forward and backward, median (range) |\n|---|---|---|---|---|")
    met = [compare(k) for k in (1, 2)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
