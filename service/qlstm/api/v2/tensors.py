"""The names of a model's tensors. `input` and `output` hold all ports, unless a listed port has that name."""

from collections.abc import Sequence

from qlstm.api.v2.schemas import V2InferRequest
from qlstm.errors import InvalidInput
from qlstm.model import Model, Port


def lists_ports(model: Model) -> bool:
    """Whether the metadata lists the ports. With one of each kind it lists `input` and `output`, each a vector."""
    return len(model.inputs) > 1 or len(model.outputs) > 1


def means_all(model: Model, side: str, name: str) -> bool:
    slices = model.input_slices if side == "input" else model.output_slices
    return name == side and not (name in slices and lists_ports(model))


def check_names(model: Model, side: str, names: Sequence[str]) -> None:
    ports: Sequence[Port] = model.inputs if side == "input" else model.outputs
    known = [port.name for port in ports]
    for index, name in enumerate(names):
        if name not in known and not (name == side and (side == "output" or len(names) == 1)):
            expected = " or ".join(map(repr, known if lists_ports(model) else [side]))
            raise InvalidInput(f"{side}s.{index}.name is {name[:40]!r}: expected {expected}", code="invalid_field")


def wanted_outputs(model: Model, request: V2InferRequest) -> dict[str, bool]:
    """The reply's tensors by name, each with whether it is binary."""
    binary = request.parameters.binary_data_output
    if not request.outputs:
        return dict.fromkeys(model.output_slices, binary) if lists_ports(model) else {"output": binary}
    wanted = {
        each.name: binary
        if each.parameters is None or each.parameters.binary_data is None
        else each.parameters.binary_data
        for each in request.outputs
    }
    if len(wanted) > 1 or "output" not in wanted:
        check_names(model, "output", list(wanted))
    return wanted
