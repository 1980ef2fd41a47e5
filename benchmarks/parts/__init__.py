"""The parts that the benchmarks share."""

import importlib
import os

# Any other way of asking for a GPU starts CUDA, which a fork cannot use afterwards.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
if "SIMULATED_GPUS" in os.environ:
    importlib.import_module("tests.simulated_cuda.kernels")
