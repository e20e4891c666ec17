"""Sets a worker process up as torch's loader does, so that a dataset cannot tell them apart."""

import random
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker


def set_up_worker(number: int, workers: int, base_seed: int, dataset: Any) -> None:
    seed = base_seed + number
    torch.set_num_threads(1)
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(torch_worker._generate_state(base_seed, number))
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=workers, seed=seed, dataset=dataset
    )
    if torch_collate.default_collate_fn_map[torch.Tensor] is torch_collate.collate_tensor_fn:
        torch_collate.default_collate_fn_map[torch.Tensor] = _stack


def _stack(batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
    """In a worker, `default_collate` would stack into /dev/shm, which is small and slow to map."""
    if batch[0].is_nested or batch[0].layout != torch.strided:
        return torch_collate.collate_tensor_fn(batch)  # for its message
    return torch.stack(batch, 0)
