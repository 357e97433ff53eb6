"""UNISONO_GLOO, under programs that know only Gloo."""

import os
import textwrap

import pytest
from support import nccl_job, python, ranks, run

ON = os.environ | {"UNISONO_GLOO": " True", "GLOO_SOCKET_IFNAME": "lo"}
START = """
from datetime import timedelta
import time, pytest, torch, torch.distributed as dist

def is_ours(group):
    from unisono.torch import communicator
    values = torch.ones(3)
    dist.all_reduce(values, group=group)
    return values.tolist() == [2] * 3 and communicator(group).statistics().calls > 0
"""


def job(code, **settings):
    return run(*ranks(2), *python(START + textwrap.dedent(code)), **{"env": ON, **settings})


def test_every_way_to_make_a_gloo_group_makes_ours():
    output = job("""
        dist.init_process_group()
        rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
        groups = [dist.new_group(backend=name) for name in ("gloo", "cpu:gloo", None)]
        assert all(map(is_ours, [dist.group.WORLD, *groups]))
        assert dist.get_backend(groups[0]) == groups[0].name() == "gloo"

        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        for index, more in enumerate([(), (timedelta(seconds=50),), (options,)]):
            own = dist.ProcessGroupGloo(dist.PrefixStore(f"own{index}", store), rank, 2, *more)
            assert isinstance(own, dist.ProcessGroupGloo) and own.name() == "gloo"
            group = dist.ProcessGroup(store, rank, 2)
            group._register_backend(torch.device("cpu"), group.BackendType.GLOO, own)
            group._set_default_backend(group.BackendType.GLOO)
            assert is_ours(group)

        layer = torch.nn.Linear(1, 1)
        model = torch.nn.parallel.DistributedDataParallel(layer, process_group=groups[0])
        model(torch.full((1,), 2.0 * rank)).backward()
        assert model.module.weight.grad == 1
        assert model._get_ddp_logging_data()["backend_name"] == "gloo"
        with pytest.raises(dist.DistBackendError, match="rank 1 passed 2"):
            dist.all_reduce(torch.ones(1 + rank))
        """)
    assert output.count("Unisono runs Gloo's") == 1


@pytest.mark.parametrize("backend", ["gloo", "unisono"])
def test_what_works_on_gloo_works(backend):
    job(f"""
        dist.init_process_group("{backend}")
        rank, world = dist.get_rank(), dist.group.WORLD
        time.sleep(0.3 * (rank == 0))
        dist.monitored_barrier(timeout=timedelta(seconds=0.01 if rank else 60))
        before = world._get_sequence_number_for_group()
        dist.barrier()
        assert world._get_sequence_number_for_group() == before + 1
        world._wait_for_pending_works()

        larger = torch.zeros(3, 2)
        dist.recv(larger[:, 0], 0) if rank else dist.send(torch.ones(2), 1)
        assert larger[:, 0].tolist() == [rank, rank, 0]

        group = dist.new_group()
        dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=50), group)
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="timeout.* for rank 1"):
                dist.all_reduce(larger, group=group)
        stuck = dist.new_group()
        if rank == 0:
            dist.all_reduce(larger, group=stuck, async_op=True)
            with pytest.raises(dist.DistBackendError, match="monitored_barrier.*rank 1"):
                dist.monitored_barrier(stuck, timedelta(milliseconds=50))
        dist.barrier()
        """)


@pytest.mark.parametrize("is_on", ["1", "0"])
def test_of_outputs_that_share_memory_the_last_wins(is_on):
    job(
        """
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        for count in 3, 100_000:
            own, out = torch.full((count,), rank + 1.0), torch.zeros(count + 1)
            dist.all_gather([out[1:], out[:-1]], own)
            assert out.eq(2)[:-1].all() and out[-1] == 1
            dist.gather(own, [out[1:].zero_()] * 2 if rank == 0 else None)
            assert (rank == 1 or out[1:].eq(2).all()) and own.eq(rank + 1).all()
            dist.all_gather([own] * 2, own)
            assert own.eq(2).all()
        dist.destroy_process_group()  # or the real Gloo may abort as Python ends
        """,
        env=ON | {"UNISONO_GLOO": is_on},
    )


def test_gloos_older_forms_work():
    job("""
        dist.init_process_group("gloo")
        rank, world = dist.get_rank(), dist.group.WORLD
        world._get_backend(torch.device("cpu")).create_device(interface="lo")
        pair = [torch.tensor([2.0 * rank + index]) for index in range(2)]
        lists = [[torch.zeros(1) for _ in range(4)] for _ in range(2)]
        world.allgather(lists, pair).wait()
        assert torch.cat(lists[1]).tolist() == [0, 1, 2, 3]

        options = dist.BroadcastOptions()
        options.rootRank = options.rootTensor = 1
        world.broadcast(pair, options).wait()
        world.allreduce(pair).wait()
        assert torch.cat(pair).tolist() == [12, 12] and is_ours(world)
        with pytest.raises(dist.DistBackendError, match="rootTensor is 1"):
            world.broadcast(pair[:1], options).wait()
        """)


def test_a_model_may_outlive_a_group_that_has_used_the_real_gloo():
    job("""
        import faulthandler
        dist.init_process_group("gloo")
        for _ in range(100):
            faulthandler.dump_traceback_later(60, exit=True)
            group, layer = dist.new_group(), torch.nn.Linear(1, 1)
            model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
            group.allreduce([torch.ones(1), torch.ones(1)]).wait()
            dist.destroy_process_group(group)
            del group, model
        assert is_ours(dist.group.WORLD)
        """)


def test_objects_and_state_dicts_carry_tensors():
    job("""
        import copyreg, unisono
        comm = unisono.connect()
        large = torch.full((3, 8192), comm.rank, dtype=torch.bfloat16)
        image = large.reshape(1, 3, 64, 128).contiguous(memory_format=torch.channels_last)
        copy, same_layout = comm.all_gather_object((large, image))[1]
        assert copy.equal(torch.ones_like(large)) and same_layout.stride() == image.stride()
        for tensor in large, copy:
            tensor.untyped_storage().resize_(0)

        copyreg.pickle(torch.Tensor, lambda tensor: (str, ("by its own reducer",)))
        assert comm.all_gather_object(torch.ones(10_000))[1 - comm.rank] == "by its own reducer"

        computed = torch.ones(2, requires_grad=True) * 2
        for values in computed, [computed]:
            with pytest.raises(unisono.InvalidArgumentError, match="detach"):
                comm.broadcast(values, 0)

        torch.manual_seed(comm.rank)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        for root, values in enumerate([model.state_dict(), model.parameters()]):
            model[0].bias.data.fill_(comm.rank + 5)
            comm.broadcast(values, root)
            assert model[0].bias.tolist() == [root + 5] * 2
        model[0].bias.data.fill_(comm.rank)
        comm.broadcast(model[0].bias, 1)
        assert model[0].bias.tolist() == [1, 1]

        tied, strided = torch.full((2, 2), comm.rank), torch.full((2, 3), comm.rank).T
        comm.broadcast([tied, strided, tied, tied.T], 1)
        assert tied.eq(1).all() and strided.eq(1).all()
        with pytest.raises(unisono.InvalidArgumentError, match="in one place"):
            comm.broadcast([tied, torch.ones(1).expand(3)], 1)
        """)


def test_a_rank_without_the_variable_is_named():
    program = """
        import os
        if os.environ["RANK"] == "{without}":
            del os.environ["UNISONO_GLOO"]
        import torch.distributed as dist
        dist.init_process_group("gloo")
        """
    for without in 0, 1:
        output = run(*ranks(2), *python(program.format(without=without)), env=ON, status=1)
        assert f"but rank {without} uses the real Gloo" in output


def test_gloos_interface_is_honoured():
    code = (
        "import os; dist.init_process_group('gloo'); assert os.environ['UNISONO_INTERFACE'] == 'lo'"
    )
    job(code, env=ON | {"GLOO_SOCKET_IFNAME": "lo ,absent0"})


def test_without_the_variable_nothing_changes():
    job(
        """
        import sys
        dist.init_process_group("gloo")
        assert type(dist.group.WORLD._get_backend(torch.device("cpu"))) is dist.ProcessGroupGloo
        assert "unisono" not in sys.modules
        """,
        env=ON | {"UNISONO_GLOO": "0"},
    )


def test_cuda_tensors_stay_with_gloo_beside_nccl():
    assert nccl_job(2, "gloo_groups", UNISONO_GLOO="1").count("is right") == 2
