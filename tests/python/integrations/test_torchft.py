import contextlib
import os
import subprocess
import sys

from support import ROOT, free_port
from torchft.coordination import LighthouseServer


def test_a_replica_is_lost_and_regained():
    address = f"127.0.0.1:{free_port()}"
    lighthouse = LighthouseServer(address, 1, join_timeout_ms=100, heartbeat_timeout_ms=1000)

    def line_with(replica, text):
        return next(line for line in replica.stdout if text in line)

    with contextlib.ExitStack() as stack:

        def start(name):
            replica = subprocess.Popen(
                [sys.executable, ROOT / "examples/python/replicas.py", name, "3000"],
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"TORCHFT_LIGHTHOUSE": f"http://{address}"},
            )
            stack.enter_context(replica)
            stack.callback(replica.kill)
            return replica

        stack.callback(lighthouse.shutdown)
        first, second = start("first"), start("second")
        line_with(first, "2 replicas")
        second.kill()
        line_with(first, "1 replicas")
        joined = line_with(start("third"), "2 replicas")
        assert line_with(first, joined.split(":")[0] + ":") == joined
