"""What a benchmark is asked to do. Each field is a flag of `sennit bench`."""

from dataclasses import KW_ONLY, dataclass

from sennit.options import require_count
from sennit.plan.workload import parse_bytes
from sennit.train.settings import DEFAULT_BATCH, parse_overrides


@dataclass(frozen=True)
class BenchSettings:
    """The model and the batch of a benchmark."""

    model: str
    """A Hub name or a folder. Only its config is read."""
    _: KW_ONLY
    nproc: int | None = None
    """Ranks to start on this machine. By default one, or those that torchrun has started."""
    layers: int | None = None
    """Keep only this many of the model's layers, so that a large model fits."""
    batch: int = DEFAULT_BATCH
    """Sequences in a step, over all ranks."""
    seq_len: int = 512
    """Tokens in a sequence."""
    steps: int = 5
    """Steps to time, after two that warm up."""
    lora_rank: int | None = None
    """Freeze the model, and train LoRA adapters of this rank on attention and the experts. Needs the lora extra."""
    kernel_table: bool = False
    """Only try every kernel on this GPU, whatever is cached, and list each one's verdict and time."""
    memory: str | None = None
    """One rank's memory, such as 80GiB, to judge what fits. By default the GPU's, or a share of the host's."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""
    attn_implementation: str | None = None
    """The attention that transformers runs, such as sdpa or eager."""
    override: tuple[str, ...] = ()
    """KEY=VALUE to change in the model's config. Repeat the flag for more."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    def __post_init__(self) -> None:
        for name in ("nproc", "layers", "batch", "steps", "lora_rank"):
            if (count := getattr(self, name)) is not None:
                require_count(name, count)
        require_count("seq_len", self.seq_len, least=2)
        if self.memory is not None:
            parse_bytes(self.memory)
        parse_overrides(self.override)
