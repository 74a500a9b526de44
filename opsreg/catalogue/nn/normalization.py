"""Layer normalisation, and the rules that the other normalisations share with it."""

from opsreg.catalogue.checks import common_dtype
from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import named, normal_axes, require_broadcast_to
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("normalization")

EPSILON = Attribute("epsilon", "float", 1e-5)


@named("axes_valid")
def normalized_axes_valid(x: TensorSpec, axes: tuple[int, ...]) -> None:
    """axes names one or more axes of x, each once."""
    if not normal_axes(axes, x.rank):
        raise Mismatch("axes", "one or more axes", axes)


def epsilon_nonnegative(epsilon: float) -> None:
    """epsilon is 0 or more."""
    if epsilon < 0:
        raise Mismatch("epsilon", "0 or more", epsilon)


def gain_and_bias_fit(
    x: TensorSpec, gain: TensorSpec, bias: TensorSpec | None, channels_first: bool
) -> None:
    """gain and bias broadcast to x: from the right, or from axis 1 with channels_first."""
    if channels_first and x.rank < 2:
        raise Mismatch("x", "rank 2 or more with channels_first", f"shape {x.shape}")
    for name, spec in (("gain", gain), ("bias", bias)):
        if spec is not None:
            target = x.shape[1 : 1 + spec.rank] if channels_first else x.shape
            require_broadcast_to(name, spec.shape, target)


def promoted(x: TensorSpec, gain: TensorSpec, bias: TensorSpec | None) -> TensorSpec:
    return TensorSpec(x.shape, common_dtype(x, gain, bias))


family.declare(
    "layer_norm",
    """(x - mean) / sqrt(variance + epsilon) * gain + bias, with the moments taken over `axes`.

    The variance is the population's. Where it and epsilon are both 0, the result is the bias.
    """,
    inputs=["x", "gain", Input("bias", optional=True)],
    outputs=[Output("y", overwrites="x")],
    attributes=[
        Attribute("axes", "axes", (-1,), position="i0:"),
        EPSILON,
        Attribute(
            "channels_first", "bool", False, "Align gain and bias with axis 1.", position="b0"
        ),
    ],
    constraints=[normalized_axes_valid, epsilon_nonnegative, gain_and_bias_fit],
    infer=promoted,
    along="axes",
    gradient=True,
    samples=[
        Sample((3, 37), (37,), (37,)),
        Sample((9,), (9,), None),
        Sample((2, 3, 5), (3, 5), (5,), axes=(1, 2)),
        Sample((2, 5, 3), (3,), (), axes=(1,), epsilon=0.1),
        Sample((2, 4, 3, 2), (4,), (4,), axes=(1, 2, 3), channels_first=True),
        Sample((2, 3), (3,), None, axes=(1, -1), violates="axes_valid"),
        Sample((2, 3), (3,), None, epsilon=-1, violates="epsilon_nonnegative"),
        Sample((2, 3), (2,), None, violates="gain_and_bias_fit"),
    ],
)
