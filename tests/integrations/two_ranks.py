"""Runs every case of the three frameworks on two gloo processes, and reports each rank's results.

A case is a function whose result is JSON-safe. `CASES=word` runs only those with that in the name.
"""

import logging
import multiprocessing
import os
import socket
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from tests.integrations import accelerate_cases, lightning_cases
from tests.support.fresh import report

MODULES = [accelerate_cases, lightning_cases]
if sys.version_info >= (3, 11):  # as Transformers 5.27 needs
    from tests.integrations import trainer_cases

    MODULES.append(trainer_cases)


def run(rank, port, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    dist.init_process_group("gloo")
    for module in MODULES:
        for name, case in module.cases(folder):
            if os.environ.get("CASES", "") in name:
                print(name, file=sys.stderr, flush=True)  # To show which one failed.
                result = case()
                # Pipes keep only short writes whole, so the first rank reports for both.
                both = [None, None]
                dist.all_gather_object(both, result)
                if rank == 0:
                    report(**{name: both})
    dist.destroy_process_group()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.filterwarnings("error", ".*replayed")
    torch.set_num_threads(1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(rank, port, Path(sys.argv[1]))) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
