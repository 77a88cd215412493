"""How the library was built, what this machine has, and whatever does not fit."""

import torch

from attentile._native import library


def facts() -> dict[str, str]:
    found = {**library.info(), "library": str(library.path), "pytorch": str(torch.__version__)}
    if sentence := _pytorch_mismatch(found["driver"]):
        found["pytorch mismatch"] = sentence
    return found


def mismatches() -> list[str]:
    return [sentence for name, sentence in facts().items() if name.endswith("mismatch")]


def _pytorch_mismatch(driver: str) -> str | None:
    if driver == "none":
        return None
    if torch.version.cuda is None:
        return "this machine has an NVIDIA driver, but PyTorch was built without CUDA"
    major = int(driver.removeprefix("CUDA ").partition(".")[0])
    if major >= int(torch.version.cuda.partition(".")[0]):
        return None
    return (
        f"PyTorch was built with CUDA {torch.version.cuda}, but the driver supports only {driver}, "
        f"so update the driver or install a PyTorch for CUDA {major}"
    )
