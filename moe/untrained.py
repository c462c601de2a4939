"""The tensors that a model is published with but that are not trained, such as a vision tower."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod

from moe.dequantize import QuantizedTensor
from moe.weight_files import LazyTensor
from moe.weights import Bucket


@dataclass(frozen=True)
class UntrainedTensors:
    tensors: Mapping[str, LazyTensor] = field(default_factory=dict)
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tensors that repeat the embedding or the head, each with the name of that one.

    DeepSeek's and GLM's prediction layers share both with the model. So these copies take the trained values.
    """

    def __bool__(self) -> bool:
        return bool(self.tensors or self.copies)

    def stream(self) -> Iterator[Bucket]:
        """The tensors as they are stored, but with the quantised ones in bf16."""
        for name, tensor in self.tensors.items():
            values = tensor[...]
            yield [(name, values.bfloat16() if isinstance(tensor, QuantizedTensor) else values)]

    def added_to(self, weights: Iterable[Bucket]) -> Iterator[Bucket]:
        """A whole model's tensors, given the stream of the trained ones."""
        for bucket in weights:
            trained = dict(bucket)
            yield [*bucket, *((name, trained[of]) for name, of in self.copies.items() if of in trained)]
        yield from self.stream()

    def size(self, module: str) -> int:
        """The number of values in the tensors whose names begin with `module`."""
        return sum(prod(tensor.get_shape()) for name, tensor in self.tensors.items() if name.startswith(module))
