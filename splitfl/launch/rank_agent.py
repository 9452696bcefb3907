"""torchrun or msrun as `--ranks` starts them: python -m splitfl.launch.rank_agent ENGINE COUNT ARGUMENTS...

On one node they listen on loopback alone. And they end, with their ranks, when the process that started them does.
"""

import os
import runpy
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

import psutil

from splitfl.launch.control_socket import await_hang_up

_LOOPBACK = "127.0.0.1"


def spans_nodes() -> bool:
    """torchrun reads its options for several nodes from the environment."""
    return os.environ.get("PET_NNODES", "1").strip() not in ("1", "1:1")


def main() -> None:
    engine, count, *arguments = sys.argv[1:]
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), name="control socket", daemon=True).start()
    if engine == "torch":
        _torchrun(count, arguments)
    else:
        _msrun(count, arguments)


def _torchrun(count: str, arguments: list[str]) -> None:
    options = {"nproc-per-node": count}
    if not spans_nodes():
        store = _loopback_store()
        options |= {"node-rank": "0", "rdzv-backend": "static", "rdzv-endpoint": f"{_LOOPBACK}:{store.port}"}
        os.environ.pop("PET_STANDALONE", None)  # It would overrule these.
    _run("torch.distributed.run", options, ["-m", "splitfl", *arguments])


def _loopback_store() -> Any:
    """torchrun's own listens on every interface, whatever its address. It shares one that this process has already."""
    from torch.distributed import TCPStore

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(_LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def _msrun(count: str, arguments: list[str]) -> None:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        master = {"master_addr": _LOOPBACK, "master_port": str(probe.getsockname()[1])}
    options = {"worker_num": count, "local_worker_num": count, "join": "True"} | master
    _run("mindspore.parallel.cluster.run", options, ["python", "-m", "splitfl", *arguments])


def _run(module: str, options: dict[str, str], command: list[str]) -> None:
    sys.argv[1:] = [*(f"--{key}={value}" for key, value in options.items()), *command]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _end_with_parent(descriptor: int) -> None:
    """A rank that waits for the others inside a framework may hold the GIL, and then cannot end itself."""
    await_hang_up(descriptor)
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    os._exit(1)


if __name__ == "__main__":
    main()
