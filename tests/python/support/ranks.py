"""Processes that form a group on loopback, and then run whichever function a test sends them."""

import datetime
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist

_PATIENCE_SECONDS = 180


def _serve(rank, size, device_type, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if device_type == "cuda":
        torch.set_default_device(f"cuda:{rank}")  # the current device stays GPU 0
    backend = "nccl" if device_type == "cuda" else "gloo"
    timeout = datetime.timedelta(seconds=_PATIENCE_SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while True:
        function, arguments = connection.recv()
        torch.manual_seed(0)  # so that all ranks draw the same whole sequence
        try:
            connection.send((function(*arguments), None))
        except BaseException:
            connection.send((None, traceback.format_exc()))


class World:
    def __init__(self, size, device_type, folders):
        self.size, self._device_type, self._folders = size, device_type, folders
        self._ranks = {}

    def run(self, function, *arguments):
        """Each rank's result. After a failure the ranks may be out of step, so they start anew."""
        if not self._ranks:
            self._start()
        for connection in self._ranks:
            connection.send((function, arguments))
        results = {}
        while waiting := [each for each in self._ranks if each not in results]:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE_SECONDS)
            result, failure = ready[0].recv() if ready else (None, "the ranks hang")
            if failure:
                self.stop()
                pytest.fail(failure, pytrace=False)
            results[ready[0]] = result
        return [results[each] for each in self._ranks]

    def _start(self):
        # Forks of one process that has imported PyTorch start at once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["attentile", "torch._dynamo"])
        store = self._folders.mktemp("world") / "store"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, self._device_type, store, theirs)
            self._ranks[ours] = context.Process(target=_serve, args=arguments, daemon=True)
            self._ranks[ours].start()

    def stop(self):
        while self._ranks:
            process = self._ranks.popitem()[1]
            process.kill()
            process.join()
