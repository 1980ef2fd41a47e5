"""A stand-in for CUDA, so that the GPU tests run on a machine without one: python -m tests.simulated_cuda ARGUMENTS

It runs Python with those arguments. A program other than pytest must import ``tests.simulated_cuda.kernels`` first.

Real on it: ``cuda`` tensors, the caching allocator, streams, events, pinning, generators, autocast and several devices.
Not real: kernels, which run as their CPU twins, and NCCL, which is gloo. So it shows nothing of numerics, cuDNN,
Inductor or speed.
"""

import os

IS_ACTIVE = "SIMULATED_GPUS" in os.environ
