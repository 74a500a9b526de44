"""CumSum, CumProd and LogCumSumExp."""

from opsreg.onnx.converters import maps

maps("CumSum", "cumsum", exclusive="exclusive", reverse="reverse")
maps("CumProd", "cumprod", exclusive="exclusive", reverse="reverse")
maps("LogCumSumExp", "logcumsumexp", axis="axis")
