"""Which formats a matrix may take, for each precision and target."""

from dataclasses import dataclass

from mdha.runtime.bundle.manifest import Precision, Target

from .gptq import Format
from .matrices import Matrix


@dataclass(frozen=True)
class Scheme:
    precision: Precision
    target: Target
    careful: bool = False
    """For a second attempt, which keeps more of the weights wide."""

    @property
    def rounds_weights(self) -> bool:
        return self.precision in ("int8", "int4", "fp8")

    @property
    def rounds_activations(self) -> bool:
        """Only then do TensorRT's 8-bit products reach the tensor cores."""
        return self.target == "tensorrt" and self.precision in ("int8", "fp8")

    @property
    def on_integer_kernels(self) -> bool:
        """The CPU's, which round each group of a product's inputs."""
        return self.target == "cpu" and self.precision in ("int8", "int4")

    @property
    def compensates(self) -> bool:
        """Whether rounding follows the inputs' covariance."""
        return self.precision == "int4" or self.rounds_activations

    @property
    def in_half_precision(self) -> bool:
        """Whether the graph computes in 16 bits."""
        return self.target == "tensorrt" or self.precision in ("fp16", "bf16", "fp8")

    def formats(self, matrix: Matrix) -> list[Format]:
        """From the narrowest on. After the last comes floating point."""
        inputs = matrix.inputs
        if self.precision == "fp8" or self.target == "tensorrt":
            # TensorRT documents groups for int4 alone, and has no fast lookup in a quantised table.
            if matrix.lookups or (self.rounds_activations and matrix.input is None and not matrix.of_experts):
                return []
            if self.precision == "int4":
                return [Format("int4", 64)] if inputs % 64 == 0 else []
            return [Format("int8" if self.precision == "int8" else "fp8")]
        int8 = Format("int8", next((group for group in (64, 32) if inputs % group == 0), None))
        # A tied table in int4 would cost SmolLM2 nearly as much quality as all its layers do.
        narrower = self.precision == "int4" and inputs % 32 == 0 and not matrix.lookups
        return [Format("int4", 32), int8] if narrower else [int8]
