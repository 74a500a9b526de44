"""An op's schema, and the translation of a call to and from the arguments that it describes."""

import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch

from opsreg.core.dtypes import Array, as_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, OpDef
from opsreg.core.spec import TensorSpec
from opsreg.dispatch import arrays
from opsreg.dispatch.binding import bind
from opsreg.torch.tensors import dtype_name, torch_dtype

_TYPES = {
    "axis": "int",
    "axes": "int[]",
    "ints": "int[]",
    "floats": "float[]",
    "strs": "str[]",
    "dtype": "str",
}
"""Where a schema's name for a type is not that of the attribute's kind."""
_PYTHON_TYPES: dict[type, Callable[[Any], Any]] = {
    torch.SymInt: int,
    torch.SymFloat: float,
    torch.SymBool: bool,
    torch.dtype: dtype_name,
}


def identifier(name: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    return f"{name}_" if keyword.iskeyword(name) else name


class Schema:
    """Inputs come by position. Attributes come by name, and None stands for the default.

    A fake tensor has no contents, so a host input is a flat list of numbers. `NAME_dims` gives its
    shape unless it is a vector, and `NAME_dtype` its dtype unless the numbers imply that.
    """

    def __init__(self, op: OpDef) -> None:
        self.op = op
        self._attributes = {identifier(each.name): each for each in op.attributes}
        self.returns_list = any(part.optional or part.variadic for part in op.outputs)
        self.has_host_inputs = any(part.host for part in op.inputs)
        self.is_plain = not any(part.host or part.variadic for part in op.inputs)
        """Whether each input is one tensor, or absent."""

    def __str__(self) -> str:
        op = self.op
        named = [
            f"{_TYPES.get(each.kind, each.kind)}{'' if each.required else '?'} {name}"
            + ("" if each.required else "=None")
            for name, each in self._attributes.items()
        ]
        for name in (identifier(part.name) for part in op.inputs if part.host):
            named += [f"int[]? {name}_dims=None", f"str? {name}_dtype=None"]
        results = (
            "Tensor[]" if self.returns_list else f"({', '.join(['Tensor'] * len(op.outputs))})"
        )
        return f"({', '.join([*self._positional(), *['*'] * bool(named), *named])}) -> {results}"

    def _positional(self) -> Iterator[str]:
        inputs = self.op.inputs
        for position, part in enumerate(inputs):
            kind = "Scalar[]" if part.host else "Tensor[]" if part.variadic else "Tensor"
            has_default = all(each.optional and not each.variadic for each in inputs[position:])
            mark = "?" * (part.optional and not part.variadic)
            yield f"{kind}{mark} {identifier(part.name)}{'=None' * has_default}"

    def arguments(
        self, inputs: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arranged inputs and the named arguments, for a call as `execute` takes it."""
        op, named = self.op, {}
        arranged, bound = bind(
            op, inputs, dict(zip(keywords, map(_plain, keywords.values()), strict=True))
        )
        for name, each in self._attributes.items():
            if (value := bound[each.name]) is not each.default:
                named[name] = value.name if each.kind == "dtype" else value
        if self.is_plain and all(map(isinstance, arranged, repeat(torch.Tensor))):
            return list(arranged), named
        slots = op.input_slots(len(arranged))
        try:
            converted = [
                _as_numbers(part, x, named) if part.host else x
                for part, x in zip(slots, _with_tensors(op, arranged), strict=True)
            ]
        except Mismatch as mismatch:
            raise mismatch.within(op.name, "array") from None
        return converted, named

    def grouped(self, arranged: Sequence[Any]) -> list[Any]:
        """The operator's positional arguments: a variadic input's are one list."""
        by_name = self.op.by_input_name(arranged)
        return [list(by_name[p.name]) if p.variadic else by_name[p.name] for p in self.op.inputs]

    def flat(self, given: Sequence[Any]) -> list[Any]:
        """The reverse of `grouped`. The dispatcher leaves out absent inputs at the end."""
        padded: list[Any] = [*given, *[None] * (len(self.op.inputs) - len(given))]
        return [
            each
            for part, value in zip(self.op.inputs, padded, strict=True)
            for each in (value if part.variadic and not part.host else [value])
        ]

    def attributes(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Those that were given, under their declared names."""
        known = self._attributes
        return {known[n].name: x for n, x in named.items() if x is not None and n in known}


def host_array(part: Input, numbers: Sequence[Any], named: Mapping[str, Any]) -> Array:
    name = identifier(part.name)
    dims, dtype = named.get(f"{name}_dims"), named.get(f"{name}_dtype")
    array = arrays.as_array(part, _plain(numbers))
    return array.astype(as_dtype(dtype or array.dtype)).reshape(-1 if dims is None else dims)


def _plain(value: Any) -> Any:
    """With Python's numbers for symbolic ones, so that `torch.compile` specialises on those."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return _PYTHON_TYPES[type(value)](value) if type(value) in _PYTHON_TYPES else value


def _as_numbers(part: Input, value: Any, named: dict[str, Any]) -> list[Any] | None:
    """Adds to `named` what the flat list does not say."""
    if value is None:
        return None
    if part.variadic:
        raise Mismatch(part.name, "a host input that is one array", "a variadic one")
    if torch.is_tensor(value) and torch._C._are_functorch_transforms_active():
        value = np.array(value.tolist(), as_dtype(dtype_name(value.dtype)))  # it has no memory
    array = arrays.as_array(part, value.detach().cpu() if torch.is_tensor(value) else _plain(value))
    name = identifier(part.name)
    if array.ndim != 1:
        named[f"{name}_dims"] = array.shape
    if hasattr(value, "dtype"):
        named[f"{name}_dtype"] = array.dtype.name
    return list(array.reshape(-1).tolist())


def _with_tensors(op: OpDef, arranged: Sequence[Any]) -> list[Any]:
    """Numbers and lists become tensors, in the dtypes that `execute` would give them."""
    slots = op.input_slots(len(arranged))
    data: list[Any] = [
        None if part.host else _plain(x) for part, x in zip(slots, arranged, strict=True)
    ]
    tensors = [x for x in data if torch.is_tensor(x)]
    if len(tensors) == sum(x is not None for x in data):
        return list(arranged)
    specs = [TensorSpec((), dtype_name(x.dtype)) if torch.is_tensor(x) else x for x in data]
    results = list(arranged)
    for index, spec in enumerate(arrays.as_specs(op, specs)):
        if spec is not None and not torch.is_tensor(x := data[index]):
            if isinstance(x, np.ndarray):
                raise Mismatch(slots[index].name, "a tensor", "a NumPy array")
            device = tensors[0].device if tensors else None
            results[index] = torch.tensor(x, dtype=torch_dtype(spec.dtype), device=device)
    return results
