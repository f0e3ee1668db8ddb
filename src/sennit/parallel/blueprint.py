"""What is known of a model before any rank is involved. Every plan starts from it."""

from torch import nn

from sennit.core.weights import DTYPES, Precision, list_weights, skeleton_of
from sennit.errors import ModelError
from sennit.model import precision
from sennit.model.dense_experts import require_routed_if_adapted
from sennit.model.gpu_only_packages import keep_cpu_tensors_from_gpu_packages
from sennit.model.lora.wrapping import adopt
from sennit.model.quantizing import Shipped, choose_formats
from sennit.model.structure import find_blocks, find_experts
from sennit.options import Options
from sennit.probe.documents import DocumentTrials
from sennit.probe.experts import route_dense_experts
from sennit.probe.rope import length_dependent_ropes

LAID_OUT = "_sennit_laid_out"


class Blueprint:
    """Making one leaves the model's weights, and what it computes, as they are."""

    def __init__(self, given: nn.Module, options: Options, shipped: Shipped | None = None) -> None:
        """`shipped` speaks for the files of a model that was built from its config alone."""
        if not isinstance(given, nn.Module):
            raise ModelError(f"The model is a {type(given).__name__}. Pass an nn.Module, such as open_model gives.")
        if any(vars(module).get(LAID_OUT) for module in given.modules()):
            raise ModelError("This model has been through parallelize already. Pass a fresh one.")
        self.adoption = adopt(given, moves_biases=options.balance == "bias")
        self.model = self.adoption.model
        self.adapter = self.adoption.adapter
        self.dtype = DTYPES[options.precision]
        route_dense_experts(self.model)
        require_routed_if_adapted(self.model)
        keep_cpu_tensors_from_gpu_packages(self.model)
        self.weights = list_weights(self.model)
        self.by_tensor = {weight.installed: weight for weight in self.weights}
        """The records by the tensors that the model came with, which are the ones that an optimizer holds."""
        self.blocks = find_blocks(self.model)
        self._require_blocks_and_experts(options)
        choose_formats(self.model, self.weights, options.quantize, shipped)
        for tensor in precision.exceptions(self.model, self.dtype) & self.by_tensor.keys():
            weight = self.by_tensor[tensor]
            weight.precision = Precision.FP32 if weight.is_parameter else Precision.OF_PASS
        self.skeleton = skeleton_of(self.model)
        """The unmodified model, without values."""
        self.documents = DocumentTrials(self.skeleton)
        self.length_dependent_ropes = list(length_dependent_ropes(self.model))

    def _require_blocks_and_experts(self, options: Options) -> None:
        works_by_block = {
            "recompute=True": options.recompute,
            "compile=True": options.compile,
            f"recompute_keeps={options.recompute_keeps!r}": options.recompute_keeps != "input",
            "offload has 'weights'": "weights" in options.offload,
            "offload has 'activations'": "activations" in options.offload,
        }
        for option, is_given in works_by_block.items():
            if is_given and not self.blocks:
                raise ModelError(f"{option}, but the model has no blocks. Keep its layers in an nn.ModuleList.")
        if options.recompute_keeps == "dense" and not find_experts(self.model):
            raise ModelError(
                "recompute_keeps='dense' runs only the experts again, and the model has none. Use 'attention'."
            )

    def release_originals(self) -> None:
        """The engine keeps the blueprint, which must not keep the unsharded tensors that the model came with."""
        for by_original in (self.by_tensor, self.adoption.replaced, self.adoption.fresh):
            by_original.clear()
