"""Run once for all measurements, so that none of them includes an import."""

import importlib
import logging

import botorch_empirical

for name in botorch_empirical.__all__:
    getattr(botorch_empirical, name)
for name in (
    "benchmarks.workloads.protocol",
    "torch.fx.experimental.symbolic_shapes",
    "torch._dynamo",
):
    importlib.import_module(name)
logging.disable(logging.WARNING)  # notices would land between the rows of a table
