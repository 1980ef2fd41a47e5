"""The parts of saves.py and goodput.py."""

import os

# Any other way of asking for a GPU starts CUDA, which a fork cannot use afterwards.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
