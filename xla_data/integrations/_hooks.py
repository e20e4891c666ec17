"""Sends our loaders to the adapters, where a framework would rebuild them as torch's.

Neither Accelerate nor Lightning has a hook for that, so these few functions of theirs are
redirected when they are imported. For any other loader they run as before.
"""

import functools
import pkgutil
import types
from typing import Any

import wrapt

from xla_data._loader.loader import DataLoader
from xla_data.integrations._stand_in import StandIn

_LIGHTNING = "trainer.connectors.data_connector:_process_dataloader"
_FABRIC = "fabric:Fabric._setup_dataloader"
_ADAPTERS = {
    "accelerate.data_loader:prepare_data_loader": "_accelerate:prepare",
    "accelerate.data_loader:skip_first_batches": "_accelerate:skip",
    "accelerate.accelerator:Accelerator.prepare_data_loader": "_accelerate:prepare_and_register",
    f"lightning.pytorch.{_LIGHTNING}": "_lightning:process",
    f"pytorch_lightning.{_LIGHTNING}": "_lightning:process",
    f"lightning.fabric.{_FABRIC}": "_lightning:set_up_for_fabric",
    f"lightning_fabric.{_FABRIC}": "_lightning:set_up_for_fabric",
}


def install() -> None:
    for target, adapter in _ADAPTERS.items():
        module, _, name = target.partition(":")
        wrapt.register_post_import_hook(functools.partial(_redirect, name, adapter), module)


def _redirect(name: str, adapter: str, module: Any) -> None:
    """The adapter gets the function as it was, and then its arguments."""
    function = functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), module
    )
    if function is None:  # An old version must still import.
        return
    stock = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    stock.__kwdefaults__ = function.__kwdefaults__

    def choose(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, DataLoader | StandIn) for each in (*args, *kwargs.values())):
            ours = pkgutil.resolve_name(f"xla_data.integrations.{adapter}")
            return ours(stock, *args, **kwargs)
        return stock(*args, **kwargs)

    # The function itself changes, since `from accelerate import ...` may have bound it already.
    function.__code__, function.__defaults__ = _forward.__code__, None
    function.__kwdefaults__, function.__wrapped__ = {"_target": choose}, stock


def _forward(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)
