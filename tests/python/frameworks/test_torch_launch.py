"""Starting a job, with no import of Unisono in it."""

import os
import sys
from pathlib import Path

import pytest
from support import ROOT, code_in, free_port, python, ranks, run

import unisono

PROGRAM = """
import os, sys, torch, torch.distributed as dist

def main(rank=-1, place="env://"):
    assert "unisono" not in sys.modules
    dist.init_process_group(sys.argv[1], place, world_size=-1 if rank < 0 else 2, rank=rank)
    x = torch.ones(1)
    future = dist.all_reduce(x, async_op=True).get_future()
    future.then(lambda _: os.write(1, f"sum {x.item()}".encode()))

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[2],), 2) if sys.argv[2:] else main()
"""


def torchrun():
    place = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path / "program.py"


@pytest.mark.long
def test_torchrun(program):
    assert run(*torchrun(), program, "unisono").count("sum 2.0") == 2


@pytest.mark.long
def test_spawn(program):
    assert run(sys.executable, program, "unisono", f"file://{program}.store").count("sum 2.0") == 2


def test_unisono_run(program):
    assert run(*ranks(2), sys.executable, program, "unisono").count("sum 2.0") == 2


def test_the_docs_code_runs():
    run(*ranks(2), *code_in("docs/pytorch.md"))
    run(*ranks(2), *code_in("docs/pytorch.md", 1))


@pytest.mark.long
def test_beside_nccl():
    """PyTorch refuses to make its NCCL backend without a GPU, so there Gloo takes that place."""
    program = """
        import torch, torch.distributed as dist
        on_gpus = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(f"cpu:unisono,cuda:{on_gpus}")
        dist.all_reduce(x := torch.ones(1))
        print(dist.group.WORLD._get_backend(torch.device("cpu")).name(), x.item())
        """
    assert run(*ranks(2, "--prefix"), *python(program)).count("unisono 2.0") == 2


def test_installing_unisono_changes_no_other_backend():
    program = """
        import sys, torch.distributed as dist
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name(), "unisono" in sys.modules)
        """
    assert "gloo False" in run(*python(program))


@pytest.mark.skipif(
    any(Path(unisono.__file__).parent.glob("_built/torch-*.so")), reason="it was built ahead"
)
@pytest.mark.parametrize(
    ("compiler", "message"),
    [("no-such-compiler", "no compiler 'no-such-compiler'"), ("c++ -fnonsense", "-fnonsense")],
)
@pytest.mark.long
def test_a_failed_build_names_its_cause(program, tmp_path, compiler, message):
    environment = {**os.environ, "CXX": compiler, "XDG_CACHE_HOME": str(tmp_path)}
    output = run(*ranks(1), sys.executable, program, "unisono", env=environment, status=1)
    assert "cannot build Unisono's PyTorch backend" in output and message in output


@pytest.mark.long
def test_the_ddp_example_agrees_with_gloo():
    output = run(
        *ranks(2), sys.executable, ROOT / "examples/python/ddp.py", "unisono", "gloo", "--rounds=1"
    )
    assert "differ by at most 0\n" in output


@pytest.mark.long
def test_the_decoding_example_agrees_with_the_whole_model():
    example = ROOT / "examples/python/decode.py"
    output = run(*ranks(2), sys.executable, example, "unisono", "gloo", "--rounds=1", "--tokens=8")
    assert "all give the unsharded model's text" in output


@pytest.mark.long
def test_a_sample_of_pytorchs_own_suite():
    assert "0 others pass on Gloo only" in run(
        sys.executable, Path(__file__).with_name("torch_suite.py"), "--every=12"
    )
