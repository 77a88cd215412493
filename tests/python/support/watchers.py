"""Changes the way that a call takes through the package."""

from torch.utils._python_dispatch import TorchDispatchMode

from attentile._native import operation


class Recorder(TorchDispatchMode):
    """Sees every operator, so calls take their default overloads, as under a compiler."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "attentile":
            self.calls.append((str(operator), args))
        return operator(*args, **kwargs or {})


def use_pytorchs_operators(monkeypatch):
    """As on a device that the library has no kernels for."""
    monkeypatch.setattr(operation, "kernel_device", lambda _: None)
