"""The annotations of a form's parameters. `opsreg.nd4j.parameters` reads them."""

from typing import Annotated, Any, TypeAlias

from opsreg.core.dtypes import EVERY_DTYPE, FLOATS, INTEGERS, NUMBERS, REALS, STRINGS, DType
from opsreg.core.opdef import Input
from opsreg.nd4j.arguments import LIST, ONE_VALUE
from opsreg.nd4j.checks import no_negative_size

# Inputs, some with patterns or a constraint. A host input reaches the function as an array.
Data: TypeAlias = Annotated[Any, Input("", EVERY_DTYPE)]
Number: TypeAlias = Annotated[Any, Input("", NUMBERS)]
Real: TypeAlias = Annotated[Any, Input("", REALS)]
Float: TypeAlias = Annotated[Any, Input("", FLOATS)]
Index: TypeAlias = Annotated[Any, Input("", INTEGERS)]
Strings: TypeAlias = Annotated[Any, Input("", STRINGS)]
Host: TypeAlias = Annotated[Any, Input("", REALS, host=True)]
Scalar: TypeAlias = Annotated[Host, ONE_VALUE]
Listed: TypeAlias = Annotated[Host, LIST]
Sizes: TypeAlias = Annotated[Listed, no_negative_size]
Filling: TypeAlias = Annotated[Any, Input("", NUMBERS, host=True), ONE_VALUE]
Text: TypeAlias = Annotated[Any, Input("", STRINGS, host=True)]

# Attributes, some with a range or choices.
Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Count: TypeAlias = Annotated[int, "[0, inf)"]
Positive: TypeAlias = Annotated[int, "[1, inf)"]
Amount: TypeAlias = Annotated[float, "[0, inf)"]
Share: TypeAlias = Annotated[float, "[0, 1]"]
Element: TypeAlias = Annotated[float, Input("", NUMBERS, host=True)]
"""As an input, it may be a bool too."""
NumberType: TypeAlias = Annotated[DType, NUMBERS]
RealType: TypeAlias = Annotated[DType, REALS]
FloatType: TypeAlias = Annotated[DType, FLOATS]
IntegerType: TypeAlias = Annotated[DType, INTEGERS]
IndexType: TypeAlias = Annotated[DType, ("int32", "int64")]
