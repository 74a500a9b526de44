"""`opsreg run`."""

import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import click
import numpy as np

import opsreg
from opsreg.cli.catalogue import to_json
from opsreg.cli.terminal import FILE, json_option, nd4j_option
from opsreg.cli.values import read_input, read_literal, save_arrays, with_dtype
from opsreg.core.dtypes import Array, DType, as_dtype
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.dispatch.binding import bind
from opsreg.nd4j.calls import LISTS, adapted

RESULT_VERSION = 1


# Unknown options are let through so that -1.5 can be an input.
@click.command("run", context_settings={"ignore_unknown_options": True})
@click.argument("name", metavar="OP")
@click.argument("words", metavar="[INPUT]... [NAME=VALUE]...", nargs=-1)
@click.option("--dtype", metavar="NAME", help="The dtype of each inline input that allows it.")
@click.option("--kernel", metavar="NAME", help="Force this kernel.")
@click.option(
    "--out",
    "paths",
    multiple=True,
    type=FILE,
    help="Write an output to this .npy file. Give it once for each output.",
)
@nd4j_option
@json_option
def command(
    name: str,
    words: tuple[str, ...],
    dtype: str | None,
    kernel: str | None,
    paths: tuple[Path, ...],
    library: ModuleType,
    as_json: bool,
) -> None:
    """Run an op on .npy files or inline values.

    NAME=VALUE sets an attribute, an input by name, or one of i_args, t_args and b_args.
    With --nd4j there is d_args too.

    \b
      opsreg run lrelu "[-1, 2]" alpha=0.2
      opsreg run prelu x.npy alpha.npy shared_axes=2,3 --out y.npy
    """
    op = library.get_op(name)
    given = _read_arguments(op, words)
    inputs, attributes = bind(op, *(given if library is opsreg else adapted(op, *given)))
    if dtype is not None:
        inputs = _inline_inputs_as(as_dtype(dtype), op, inputs)
    result = opsreg.execute(op, *inputs, kernel=kernel, **attributes)
    arrays = as_tuple(result)
    if paths:
        save_arrays(paths, arrays)
    places: Sequence[Path | None] = paths or [None] * len(arrays)
    outputs = list(zip(_output_names(op, len(arrays)), arrays, places, strict=True))
    if as_json:
        entries = [_as_entry(*output) for output in outputs]
        click.echo(to_json({"version": RESULT_VERSION, "op": op.name, "outputs": entries}, None))
    else:
        click.echo("\n".join(_as_text(*output) for output in outputs))


def _read_arguments(op: OpDef, words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    inputs: list[Any] = []
    keywords: dict[str, Any] = {}
    for word in words:
        if word.startswith("--"):
            raise click.UsageError(f"No such option {word}. An attribute is written NAME=VALUE.")
        match = re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.DOTALL)
        if match and not _is_a_file(op, word):
            name, text = match.groups()
            if name in keywords:
                raise OpError(f"{op.name}: {name} is given twice")
            keywords[name] = _read_keyword(op, name, text)
        else:
            inputs.append(read_input(word))
    return inputs, keywords


def _is_a_file(op: OpDef, word: str) -> bool:
    """Whether NAME=VALUE is a file's name. Where it could be either, it sets the argument."""
    name, _, text = word.partition("=")
    is_argument = name in (*op.argument_names, *LISTS)
    try:
        if not Path(word).is_file():
            return False
        return not is_argument or (text.endswith(".npy") and not Path(text).exists())
    except OSError:  # a long inline value is too long for a file's name
        return False


def _read_keyword(op: OpDef, name: str, text: str) -> Any:
    for part in op.inputs:
        if part.name == name:
            return [read_input(text)] if part.variadic else read_input(text)
    value = read_literal(text)
    if name in LISTS and not isinstance(value, list | tuple):
        return [value]
    is_text = any(each.name == name and each.kind == "str" for each in op.attributes)
    return text if is_text and not isinstance(value, str) else value


def _inline_inputs_as(dtype: DType, op: OpDef, inputs: Sequence[Any]) -> tuple[Any, ...]:
    takes_it = [
        not (value is None or isinstance(value, np.ndarray) or part.host) and dtype in part.dtypes
        for part, value in zip(op.input_slots(len(inputs)), inputs, strict=True)
    ]
    if not any(takes_it):
        raise OpError(f"{op.name}: --dtype: no inline input of this call allows {dtype}")
    pairs = zip(inputs, takes_it, strict=True)
    return tuple(with_dtype(value, dtype) if takes else value for value, takes in pairs)


def _output_names(op: OpDef, count: int) -> list[str]:
    """Numbers stand in where the count does not tell which declared outputs these are."""
    required = [part for part in op.outputs if not part.optional]
    for parts in (op.outputs, required):
        if len(parts) == count and not any(part.variadic for part in parts):
            return [part.name for part in parts]
    return [f"output{index}" for index in range(count)]


def _as_entry(name: str, array: Array, path: Path | None) -> dict[str, Any]:
    contents = {"file": str(path)} if path else {"values": array.tolist()}
    return {"name": name, "dtype": array.dtype, "shape": array.shape, **contents}


def _as_text(name: str, array: Array, path: Path | None) -> str:
    heading = f"{name}: {array.dtype} {array.shape}"
    if path:
        return f"{heading} written to {click.format_filename(path)}"
    return f"{heading}\n{np.array2string(array, separator=', ')}"
