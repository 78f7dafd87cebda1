"""What every source yields: a Keras model to export, and the answers to hold the result to."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.bundle.task import Task
from attn_runtime.errors import AttnError
from attn_runtime.inputs import row_count, take_rows
from attn_runtime.verify.measures import kept_tokens

BEFORE_LOGITS = "before_logits"
_POSITIONS: ContextVar[int | None] = ContextVar("positions", default=None)

type Tensor = Any
Tensors = dict[str, Tensor]
Forward = Callable[[Tensors], Tensors]
type TextItem = str | tuple[str, str]  # a pair only if the task's preprocessor takes pairs
TextReader = Callable[[Iterable[Any], list[str]], Iterator[Arrays]]  # (items, notes to add to) -> samples


@dataclass(frozen=True)
class Original:
    name: str  # for the default bundle folder
    description: str
    root: Any  # the Keras layer that holds every weight
    forward: Forward  # calls `root`; this is what gets converted
    signature: Signature
    judge: Forward | None = None  # where `root` is a copy: the user's own object, or the Keras that saved it
    task: Task = field(default_factory=Task)
    notes: tuple[str, ...] = ()
    uniform_inputs: bool = False  # synthetic samples are uniform in [0, 1) instead of standard normal
    tokenizer: str | None = None  # the contents of tokenizer.json
    read_text: TextReader | None = None
    is_one_layer: bool = False  # its input is a layer's activations, not the user's own units
    any_batch: bool = True  # False if the Keras model itself takes only `signature.batch` rows
    stream: tuple[Signature, ...] = ()  # the step and perhaps the start, once it is known to stream
    rows_at_once: int = 1  # how many samples to run together; the survey sets it
    longest_sample: int | None = None  # a language model's context may be too long to run whole
    close: Callable[[], object] = lambda: None  # ends the process that `judge` asks, if there is one

    def run(self, forward: Forward, inputs: Arrays, positions: int | None = None) -> Arrays:
        """Run eagerly on at most `rows_at_once` samples. A decoder's logits are thinned to `positions`."""
        rows = row_count(inputs)
        if not self.any_batch:
            inputs = take_rows(inputs, np.arange(self.signature.batch) % rows)
        try:
            with _POSITIONS.set(positions):
                return take_rows(run_eagerly(forward, inputs), slice(rows))
        except tf.errors.OpError as error:
            raise AttnError(f"the original model fails on the samples: {keras_message(error)}") from error

    def expected(self, inputs: Arrays, positions: int | None = None) -> Arrays:
        return self.run(self.judge or self.forward, inputs, positions)

    @property
    def weight_count(self) -> int:
        return sum(math.prod(one.shape) for one in self.root.weights)


def array_of(variable: Any) -> Array:
    """A Keras variable's values, without the copy that NumPy would make. They are only to be read."""
    with tf.init_scope():
        return np.asarray(memoryview(tf.convert_to_tensor(variable)))


def run_eagerly(forward: Forward, inputs: Arrays) -> Arrays:
    outputs = forward({name: tf.constant(array) for name, array in inputs.items()})
    return {name: np.asarray(tensor) for name, tensor in outputs.items()}


def before_logits(hidden: Tensor) -> Tensor:
    """Mark where a decoder's head starts. From here a step computes only its last few positions."""
    if (count := _POSITIONS.get()) and count < hidden.shape[1]:
        return tf.gather(hidden, kept_tokens(hidden.shape[1], count), axis=1)
    return tf.identity(hidden, name=BEFORE_LOGITS)


def keras_message(error: BaseException) -> str:
    """Keras wraps the cause in a line that names the layer and a list of its arguments."""
    cause = str(error).split("Arguments received")[0].replace("\x1b[1m", "").replace("\x1b[0m", "")
    return " ".join(cause.split())[:500]
