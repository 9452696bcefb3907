"""The entry point: one sentence and a status for a user's mistake, a traceback for ours."""

import logging
import os
import sys
import traceback

from splitfl.cli.streams import Unfailing
from splitfl.core.control import SITE_LOGGER
from splitfl.core.errors import SplitflError, full_disk_as_error
from splitfl.core.memory import keep_freed_memory


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from splitfl.reporting.console import say

        say(record.getMessage(), error=record.levelno >= logging.WARNING)


def main() -> None:
    keep_freed_memory()
    output = Unfailing(sys.stdout)
    sys.stdout, sys.stderr = output, Unfailing(sys.stderr)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # gRPC's own resolver asks DNS, and waits for it, even for a name that /etc/hosts has.
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
    logger = logging.getLogger("splitfl")
    logger.addHandler(_Lines())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger(SITE_LOGGER).setLevel(logging.WARNING)

    from splitfl.cli.commands import app
    from splitfl.cli.failure import failure
    from splitfl.launch import control_socket
    from splitfl.launch.rank_launcher import exit_status

    parent = control_socket.inherited()
    if parent and parent.config:
        failure.outlet = parent.report_error
    status = 0
    try:
        with full_disk_as_error():
            app(prog_name="splitfl")
    except SystemExit as exit_:
        status = int(exit_.code or 0)
    except SplitflError as error:
        failure.report(error)
        status = error.status
    except Exception:
        traceback.print_exc()
        status = 1
    output.flush()
    if output.error and not status:
        print(f"error: cannot write to the standard output: {output.error.strerror}", file=sys.stderr)
        status = 1
    sys.stderr.flush()
    # All is on disk by now. An orderly teardown would wait for, or crash in, threads that are inside a framework.
    os._exit(exit_status(status))
