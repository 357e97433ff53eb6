import os
import re
import sys
from pathlib import Path

import pytest
from support import free_port, run


@pytest.mark.parametrize("package", ["trainer", "accelerate", "lightning", "deepspeed"])
def test_it_trains_to_gloos_loss(package, tmp_path):
    def losses(backend):
        place = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
        torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place
        quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu"}
        program = Path(__file__).with_name("trainers.py")
        output = run(*torchrun, program, package, backend, cwd=tmp_path, env=os.environ | quiet)
        return re.findall(r"final loss (\S+)", output)

    ours = losses("unisono")
    assert len(ours) == 2 and ours[0] == ours[1]
    assert ours == losses("gloo")
