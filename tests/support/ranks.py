"""Starts a backbone on several ranks, with the owner's roles in this process."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from splitfl.core.control import Control
from splitfl.job.load import build
from splitfl.launch.threads import Threads
from splitfl.launch.training import main_of
from splitfl.transport.grpc_network import GrpcNetwork
from tests.support.jobs import ROOT, Run, write_job
from tests.support.processes import until

ENV = {"PYTHONPATH": str(ROOT)}


class Spread:
    def __init__(self, shell, ports, folder):
        self.shell, self._ports, self.folder = shell, ports, folder

    def start_backbone(self, name, *arguments, faults=None, ranks=2, is_direct=True):
        """Unless it `is_direct`, splitfl chooses and starts the launcher, and there are no faults."""
        if not is_direct:
            return self.shell.start(*arguments, "--ranks", ranks, env=ENV)
        host, port = self._ports.take().split(":")
        command = ["-m", "tests.support.rigged", self.folder, json.dumps(faults or {}), *arguments]
        if name == "torch":
            options = [
                f"--nproc-per-node={ranks}",
                f"--master-addr={host}",
                f"--master-port={port}",
                "--max-restarts=1",
            ]
            command.append("--set=parties.backbone.allow_plaintext=true")
            return self.shell.start(*options, *command, module="torch.distributed.run", env=ENV)
        options = [f"--worker_num={ranks}", f"--local_worker_num={ranks}", f"--master_port={port}", "--join=True"]
        return self.shell.start(*options, "python", *command, module="mindspore.parallel.cluster.run", env=ENV)

    def train(self, settings, run, **options):
        """msrun restarts nothing itself, so it is started again, once, as a supervisor would."""
        settings = settings | self._ports.addresses()
        config, name = build(settings), settings["parties.backbone.engine"]
        arguments = ["party", "--role", "backbone", "-c", write_job(self.folder / "job.yaml", settings), "--out", run]
        mains = {role: main_of(role, config, run, Control()) for role in ("scheduler", "embedding", "head")}
        with ThreadPoolExecutor() as pool, ExitStack() as stack:
            owner = pool.submit(Threads(config, control := Control(), GrpcNetwork(config)).run, mains, run)
            stack.callback(control.stop.set)
            backbone = self.start_backbone(name, *arguments, **options)

            def is_over():
                # splitfl would start ranks that fail again, ten times.
                assert options.get("is_direct", True) or "Traceback" not in backbone.output, backbone.output
                return backbone.popen.poll() is not None or (owner.done() and owner.result())

            until(is_over, 240)
            if backbone.popen.wait(240) and name == "mindspore" and (self.folder / "kill").exists():
                backbone = self.start_backbone(name, *arguments, **options)
            assert backbone.popen.wait(240) == 0, backbone.output
            owner.result()
        return Run(run)
