"""What a benchmark has found, and its table."""

from dataclasses import dataclass

from sennit.plan.workload import show_bytes


@dataclass(frozen=True)
class Measurement:
    step_seconds: float
    tokens_per_second: float
    tflops_per_rank: float
    peak_memory_bytes: int
    """Of the fullest rank."""
    wait_seconds: float | None
    """The ranks' mean, in a step. DDP does not tell its own."""


@dataclass(frozen=True)
class Result:
    model: str
    layers: int
    parameters: int
    ranks: int
    device: str
    layout: dict[str, int]
    precision: str
    batch: int
    seq_len: int
    flops_per_step: float
    sennit: Measurement
    stock_micro_batch: int | None
    """None if stock transformers cannot run this job."""
    stock_note: str
    """How stock transformers ran, or why it did not."""
    stock: Measurement | None = None

    def __str__(self) -> str:
        rows = [("", "tokens/s", "TFLOP/s a rank", "peak memory", "step", "exposed wait"), _row("Sennit", self.sennit)]
        verdict = []
        if self.stock:
            rows.append(_row("transformers", self.stock))
            speed = self.sennit.tokens_per_second / self.stock.tokens_per_second
            memory = self.sennit.peak_memory_bytes / self.stock.peak_memory_bytes
            verdict = [f"Sennit has {speed:.2f} times the speed, in {memory:.2f} times the memory."]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
        layout = ", ".join(f"{name}={value}" for name, value in self.layout.items())
        heading = [
            f"Model: {self.model}, {self.layers} layers, {self.parameters:,} parameters, random weights",
            f"Batch: {self.batch:,} rows of {self.seq_len:,} tokens",
            f"Ranks: {self.ranks} on {self.device}, in {self.precision}, with {layout}",
        ]
        return "\n".join([*heading, "", *table, "", *verdict, self.stock_note])


def _row(name: str, each: Measurement) -> tuple[str, ...]:
    wait = each.wait_seconds
    return (
        name,
        f"{each.tokens_per_second:,.0f}",
        f"{each.tflops_per_rank:.4g}",
        show_bytes(each.peak_memory_bytes),
        f"{each.step_seconds:.3f} s",
        "-" if wait is None else f"{wait:.3f} s ({wait / each.step_seconds:.0%})",
    )
