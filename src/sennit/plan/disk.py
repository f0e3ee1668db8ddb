"""The disk that a run takes."""

from sennit.core.weights import Weight
from sennit.plan.memory import PlannedStep

CHECKPOINTS = 3
"""A run keeps two by default, and removes the oldest only once a third is whole."""


def disk_bytes(step: PlannedStep) -> dict[str, int]:
    """A checkpoint leaves out the frozen weights, which it finds in the model's own files."""
    anatomy = step.anatomy
    parameters = [weight for weight in anatomy.weights if weight.is_parameter]
    in_blocks = {weight.name for weight in parameters} - {weight.name for weight in anatomy.outside_blocks}

    def in_checkpoint(weight: Weight) -> int:
        gets_muon = step.optimizer == "muon" and weight.name in in_blocks and len(weight.shape) > 1
        moments = 4 if gets_muon or step.optimizer == "lean-adamw" else 8
        return (4 + moments) * weight.shape.numel()

    def in_files(weight: Weight) -> int:
        if weight.quant_format and not step.options.quantize:
            return weight.shape[0] * weight.quant_format.nbytes
        return weight.shape.numel() * weight.dtype.itemsize

    trained = [weight for weight in parameters if weight.trainable]
    checkpoint = sum(map(in_checkpoint, trained))
    if anatomy.has_adapter:
        export = 4 * sum(weight.shape.numel() for weight in trained)
        model = sum(in_files(weight) for weight in parameters if not weight.trainable)
    else:
        export = model = sum(map(in_files, parameters))
    return {"total": CHECKPOINTS * checkpoint + export, "checkpoint": checkpoint, "export": export, "model": model}
