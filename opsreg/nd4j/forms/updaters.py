"""Optimizers. Their hyperparameters are in `t_args`, or are scalar inputs after the states."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import makes_one_call
from opsreg.catalogue.nn.updaters import _sgd_step
from opsreg.core.opdef import Sample
from opsreg.core.registry import BUILTINS, lookup
from opsreg.nd4j.declaring import form
from opsreg.nd4j.kinds import Amount, Float

_STATE = np.array([0.25, 1.5, 0.0625])
_USUAL = {
    "rate": 0.125,
    "momentum": 0.9,
    "decay": 0.95,
    "beta1": 0.9,
    "beta2": 0.99,
    "epsilon": 1e-6,
}


def _declare(name: str, builtin: str, states: str, hyperparameters: str, unused: str = "") -> None:
    arrays, names = ["g", *states.split()], hyperparameters.split()
    outputs = " ".join(["update", *(f"new_{each}" for each in arrays[1:])])
    counts_steps = "beta1" in names
    ranges = {each.name: str(each.range) for each in lookup(BUILTINS, builtin).attributes}
    usual: Any = {each: _USUAL[each] for each in names}

    @form(
        Sample(*[_STATE] * len(arrays), **usual),
        name=f"{name}_updater",
        doc=f"`{builtin}`." + " Its step is the iteration plus 1." * counts_steps,
        inputs={f"g {states}": Float} | {f"{x}?" if x == unused else x: float for x in names},
        defaults={"iteration": 0} if counts_steps else {},
        outputs=outputs,
        shapes={f"g {states} {outputs}": "*shape"},
        ranges={"rate iteration": "[0, inf)", **ranges},
        gradient=False,
    )
    @makes_one_call
    def updater(*inputs: Any, **counted: int) -> Any:
        given = dict(zip(names, inputs[len(arrays) :], strict=True))
        given.pop(unused, None)
        scalars = [np.array(given.pop("rate"), float)] if "rate" in given else []
        scalars += [np.array(counted["iteration"] + 1)] if counts_steps else []
        return getattr(ops, builtin)(*inputs[: len(arrays)], *scalars, **given)


_ADAM = "rate beta1 beta2 epsilon"
_declare("nesterovs", "nesterov_step", "v", "rate momentum")
_declare("ada_grad", "adagrad_step", "s", "rate epsilon")
_declare("rms_prop", "rmsprop_step", "s", "rate decay epsilon")
_declare("ada_delta", "adadelta_step", "s d", "decay epsilon")
_declare("adam", "adam_step", "v m", _ADAM)
_declare("ams_grad", "amsgrad_step", "v m h", _ADAM)
_declare("ada_max", "adamax_step", "u m", _ADAM, unused="epsilon")
_declare("nadam", "nadam_step", "v m", _ADAM)


@form(Sample((3,), rate=0.125), outputs="update!", shapes={"g update": "*shape"})
@makes_one_call
def sgd_updater(g: Float, rate: Amount) -> Any:
    """rate * g."""
    return _sgd_step(np.array(rate, float), g)


@form(synonyms="ApplyGradientDescent", shapes={"x g y": "*shape"}, gradient=False)
@makes_one_call
def apply_sgd(x: Float, g: Float, rate: Amount) -> Any:
    """x - rate * g."""
    return _sgd_step(np.array(rate, float), g, x)
