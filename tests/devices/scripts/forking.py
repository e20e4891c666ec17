"""Starts the processes of a job by forking, so that they share one import of the libraries."""

import multiprocessing
import socket
from multiprocessing.connection import wait

import xla_data as xd


def run_job(main, count):
    """Calls `main(rank, count, address)` in each of `count` processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    context = multiprocessing.get_context("fork")
    running = [context.Process(target=main, args=(rank, count, address)) for rank in range(count)]
    for process in running:
        process.start()
    try:
        while running:
            ended = wait([process.sentinel for process in running])
            process = next(process for process in running if process.sentinel in ended)
            process.join()
            running.remove(process)
            assert process.exitcode == 0
    finally:
        for process in running:
            process.kill()


def refusal(make):
    try:
        list(make())
    except xd.XlaDataError as error:
        return str(error)
