"""Finds out which accelerators and runtimes this machine has, without starting any."""

import importlib.util
import os
from pathlib import Path

import torch

from xla_data._errors import UsageError

_GOOGLE = "0x1ae0"
# Google's network cards and disks share the vendor number, so the products are listed.
_TPU_PRODUCTS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def has_torch_xla() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


def installed_runtime() -> str:
    """The doctor's name for the runtime that a job here would most likely use."""
    if importlib.util.find_spec("torch_tpu") is not None:
        return "torch"
    # torch_xla's kernels need JAX, so JAX beside it says little.
    if has_torch_xla() and "JAX_COORDINATOR_ADDRESS" not in os.environ:
        return "xla"
    return "jax" if importlib.util.find_spec("jax") is not None else "torch"


def tpu_chips(pci: Path = Path("/sys/bus/pci/devices")) -> int:
    """TPU chips on this host, counted without loading libtpu or asking the network."""
    chips = 0
    for slot in pci.glob("*"):
        try:
            vendor, product = ((slot / name).read_text().strip() for name in ("vendor", "device"))
        except OSError:
            continue
        chips += vendor == _GOOGLE and product in _TPU_PRODUCTS
    return chips


def best_device() -> torch.device:
    """An XLA device where torch_xla is installed, else torch's accelerator or the CPU."""
    if not has_torch_xla():
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        import torch_xla
    except ImportError as error:
        raise UsageError(
            f"torch_xla is installed but cannot be imported: {error}. Run `xla-data doctor`, or "
            "pass --device cpu."
        ) from error
    os.environ.setdefault("PJRT_DEVICE", "CPU")  # the import has chosen a TPU if there is one
    return torch_xla.device()
