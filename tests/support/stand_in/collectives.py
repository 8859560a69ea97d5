"""Collectives on the stand-in's tensors, which gloo carries out on their memory.

As with NCCL, they count as no wait, and a group made with "other:gloo" refuses CPU tensors.
"""

import warnings

import torch
import torch.distributed as dist

from tests.support.stand_in.memory import NAME, on_host


def register():
    library = torch.library.Library("c10d", "IMPL")
    kernels = {
        "allreduce_": all_reduce,
        "broadcast_": broadcast,
        "allgather_": all_gather,
        "_allgather_base_": all_gather_into_tensor,
        "_reduce_scatter_base_": reduce_scatter,
        "barrier": barrier,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that torch's own kernels are overridden
        for name, kernel in kernels.items():
            library.impl(name, kernel, "PrivateUse1", allow_override=True)
    return library


def gloo_of(group):
    return dist.ProcessGroup.unbox(group)._get_backend(torch.device(NAME))


def finished(work, result):
    """Work whose future holds the device's tensors, not the host's views of them."""
    work.wait()
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def all_reduce(tensors, group, op, *_):
    gloo, op = gloo_of(group), dist.ReduceOp.RedOpType(op.op())
    averages = op == dist.ReduceOp.AVG
    views = [on_host(tensor) for tensor in tensors]
    work = finished(gloo.allreduce(views, dist.ReduceOp.SUM if averages else op), tensors)
    if averages:
        views[0].div_(gloo.size())
    return tensors, work


def broadcast(tensors, group, root, *_):
    return tensors, finished(gloo_of(group).broadcast(on_host(tensors[0]), root), tensors)


def all_gather(outputs, inputs, group, *_):
    views = [on_host(output) for output in outputs[0]]
    return outputs, finished(gloo_of(group).allgather([views], [on_host(inputs[0])]), outputs[0])


def all_gather_into_tensor(output, part, group, *_):
    gloo = gloo_of(group)
    views = list(on_host(output).view(-1).chunk(gloo.size()))
    return output, finished(gloo.allgather([views], [on_host(part).view(-1).clone()]), [output])


def reduce_scatter(output, whole, group, op, *_):
    gloo, total = gloo_of(group), whole.clone()
    _, work = all_reduce([total], group, op)
    on_host(output).copy_(on_host(total).chunk(gloo.size())[gloo.rank()])
    return output, work


def barrier(tensor, group, *_):
    return finished(gloo_of(group).allreduce([torch.zeros(1, device="cpu")]), [])
