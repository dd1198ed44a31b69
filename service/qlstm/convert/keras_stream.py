"""What the Keras reader keeps track of: a layer's unread options, and the shape of the values between layers."""

import math
from typing import Any

from qlstm.convert.keras_file import Weights
from qlstm.errors import InvalidModel
from qlstm.model import Layer, Signal
from qlstm.model.signal import MAX_SIGNAL_SIZE, checked_integer

_FLOAT_POLICIES = (None, "float32", "float16", "float64", "mixed_float16", "mixed_bfloat16")
_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint", "trainable")


class KerasLayer:
    """One layer's description. Its builder must take, expect or ignore every option, so none is dropped unseen."""

    def __init__(self, kind: str, config: dict[str, Any], path: str) -> None:
        self.kind, self.path, self.name = kind, path, config.get("name")
        self.within_step = False  # inside TimeDistributed
        self._unread = {k: v for k, v in config.items() if k != "name" and not k.endswith(_FOR_TRAINING)}
        policy = self._unread.pop("dtype", None)
        if isinstance(policy, dict):
            policy = policy["config"].get("mode") or policy["config"].get("name", policy["class_name"])
        if self._unread.pop("quantization_config", None) or policy not in _FLOAT_POLICIES:
            raise InvalidModel(
                f"layer {self.name!r} ({kind}) has the dtype {policy} or is quantized; expected float32 or float16. "
                "Save the float model, and quantize it with --precision"
            )

    def take(self, option: str) -> Any:
        if option not in self._unread:
            raise InvalidModel(f"the option {option} is missing")
        return self._unread.pop(option)

    def size(self, option: str) -> int:
        value = self.take(option)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        return checked_integer(option, value, 1, MAX_SIGNAL_SIZE)

    def expect(self, option: str, *accepted: Any, advice: str = "") -> Any:
        """An option that an older Keras did not write has the first accepted value."""
        found = self._unread.pop(option, accepted[0])
        if found not in accepted:
            expected = " or ".join(map(str, accepted))
            raise InvalidModel(f"the option {option} is {str(found)[:120]}; expected {expected}. {advice}".rstrip(". "))
        return found

    def ignore(self, *options: str) -> None:
        for option in options:
            self._unread.pop(option, None)

    def refuse_unread(self) -> None:
        if self._unread:
            raise InvalidModel(f"found the unknown options {', '.join(list(self._unread)[:8])}")


class Stream:
    """The layers so far, and the Keras tensor after them: [batch, steps, *shape], or [batch, *shape] if not `timed`."""

    def __init__(self, input_shape: list[Any], weights: Weights, tokens: bool) -> None:
        self.weights = weights
        self.layers: list[Layer] = []
        self.summarized = False  # the time axis was there and is gone
        self._tokens = tokens
        self.start_as(input_shape)

    def start_as(self, shape: list[Any]) -> None:
        """Time is the first axis, unless the input is a single vector of values."""
        self.timed = len(shape) > 1 or self._tokens
        self.steps = sizes(shape[:1])[0] if self.timed and shape[0] is not None else None
        self.shape = sizes(shape[self.timed :])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1]

    def add(self, kind: type[Layer], shape: tuple[int, ...], **fields: Any) -> None:
        input = fields.pop("input", Signal(self.size))
        self.layers.append(kind(input=input, output=Signal(math.prod(shape)), **fields))
        self.shape = shape

    def sees_time(self, layer: KerasLayer) -> bool:
        if layer.within_step and not self.timed:
            raise InvalidModel(f"TimeDistributed is applied to {self}; expected a sequence of steps")
        return self.timed and not layer.within_step

    def summarize(self) -> None:
        self.timed, self.summarized = False, True

    def __str__(self) -> str:
        return f"[{', '.join(['batch', *['steps'] * self.timed, *map(str, self.shape)])}]"


def sizes(shape: list[Any]) -> tuple[int, ...]:
    return tuple(checked_integer("the size of a step's axis", size, 1, MAX_SIGNAL_SIZE) for size in shape)
