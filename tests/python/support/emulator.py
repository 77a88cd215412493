"""With the emulator's build of the library, the CPU's tensors are handed over as the GPU's."""

import ctypes

from attentile._native import library

EMULATED = library.info().get("cuda:0", "").startswith("emulator")

ctypes.c_bool.in_dll(library.binding, "attentile_torch_emulates_gpu").value = EMULATED
