"""Imports torch once, then forks a rank for each socket that it is sent."""

import contextlib
import faulthandler
import gc
import importlib.util
import multiprocessing
import os
import signal
import socket
import sys
import warnings
from multiprocessing.connection import Connection

import torch

import xla_data as xd
from tests.soak import rank


def main():
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork")
    # The optimizer would import Triton, which the newest torch brings and which prints at exit.
    sys.modules["triton"] = None
    rank.new_model("cpu")  # An optimizer imports seconds' worth of torch.
    if has_xla := importlib.util.find_spec("torch_xla") is not None:
        importlib.import_module("torch_xla")
    # Any other output fails the soak. A cache this small is now and then full of shards in use.
    warnings.filterwarnings("ignore", "The cache .* (has no room|too small)", xd.XlaDataWarning)
    warnings.filterwarnings("ignore", "The state has no position", xd.XlaDataWarning)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create", UserWarning)
    gc.freeze()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(sys.argv[1])) as driver:
        driver.send(bytes([has_xla]))
        while (descriptors := socket.recv_fds(driver, 1, 1)[1]) and os.fork():
            os.close(descriptors[0])
    if descriptors:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with Connection(descriptors[0]) as line, contextlib.suppress(EOFError, ConnectionError):
            line.send(os.getpid())
            rank.serve(line)


if __name__ == "__main__":
    main()
