"""What is done for an RLM call once its sandbox is up and before its model is first asked."""

from typing import Any

from .dspy_internals import RlmCall
from .fields import tables
from .protocol import plain


def mend_previews(call: RlmCall) -> None:
    """Have the prompt describe each input as the guest will hold it."""
    for position, variable in enumerate(call.variables):
        if variable.name in call.inputs and (changes := _description(call.inputs[variable.name])):
            call.variables[position] = variable.model_copy(update=changes)


def packages_for_outputs(call: RlmCall) -> list[str]:
    """The model cannot build a table without them, and may have been given none."""
    return ["pandas", "pyarrow"] if any(map(tables.is_named_in, call.outputs.values())) else []


def _description(value: Any) -> dict[str, str]:
    name = type(value).__name__
    if plain.is_table(value):
        return {"type_name": f"pandas.{'Series' if value.ndim == 1 else 'DataFrame'}", "preview": tables.preview(value)}
    if plain.is_a(value, "numpy", "ndarray"):
        return {"type_name": f"numpy.{name} of {value.dtype}, with shape {value.shape}"}
    return {}
