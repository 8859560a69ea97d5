"""Every operator on the stand-in: the CPU's kernel, under the rules that CUDA's keep."""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.stand_in.backend import drawing
from tests.support.stand_in.log import KERNELS, WAITS
from tests.support.stand_in.memory import CPU_KERNEL, NAME, is_ours, on_device, on_host, point

COPIES = {"copy_", "_to_copy"}
READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"}
INDEXING = {"index", "index_put_", "_index_put_impl_"}
CONVOLUTIONS = {"convolution", "convolution_backward"}
PRODUCTS = {"mm", "addmm", "bmm", *CONVOLUTIONS}

uses_tf32 = False


def register():
    library = torch.library.Library("aten", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace != "aten" or not needs_a_kernel(full_name, name, overload):
            continue
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        if name == "resize_":
            kernel = resize
        elif op.is_view or name == "set_":  # these touch no values
            kernel = functools.partial(op.redispatch, CPU_KERNEL)
        else:
            kernel = functools.partial(run, op, name)
        library.impl(overloaded, kernel, "PrivateUse1")
    return library


def needs_a_kernel(full_name, name, overload):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
    if has_kernel("CompositeImplicitAutograd"):  # torch breaks it into other operators
        return False
    if name.startswith("_foreach_"):  # one kernel for the whole list, as on CUDA
        return "out" not in overload
    return has_kernel("CPU") or (name in COPIES | CONVOLUTIONS and not overload)


def resize(tensor, size, *, memory_format=None):
    if torch.Size(size).numel() > tensor.numel():
        return point(tensor, torch.empty(size, dtype=tensor.dtype, device="cpu"))
    return torch.ops.aten.resize_.default.redispatch(CPU_KERNEL, tensor, size)


def run(op, name, /, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    stays = kwargs.get("device") is None or kwargs["device"].type == NAME
    refuse_mixed_devices(name, args, tensors)
    log(name, args, kwargs, stays)

    twins = {id(tensor): twin_of(tensor, name) for tensor in tensors}
    # An empty out= is resized by the kernel, which borrowed memory cannot be.
    outs = [t for t in kwargs.values() if isinstance(t, torch.Tensor) and is_ours(t)]
    unsized = [out for out in outs if not out.numel()]
    twins |= {id(out): torch.empty(0, dtype=out.dtype, device="cpu") for out in unsized}
    originals = {id(twins[id(tensor)]): tensor for tensor in tensors}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return twins[id(value)] if isinstance(value, torch.Tensor) else value

    def from_host(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals:
            return originals[id(value)]
        return on_device(value) if stays else value

    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if name.startswith("bitwise_"):  # `mask & True` comes as two tensors' operator, with a bool
        op = op.overloadpacket
    with drawing() if is_random else contextlib.nullcontext():
        result = op(*tree_map(to_host, args), **tree_map(to_host, kwargs))
    if name.startswith("_foreach_") and name.endswith("_") and name != "_foreach_zero_":
        torch.autograd.graph.increment_version(args[0])  # CUDA's kernels do so, except that one
    for out in unsized:
        point(out, twins[id(out)])
    if isinstance(result, tuple):  # a Python kernel cannot return an undefined tensor
        result = tuple(torch.empty(0, device="cpu") if part is None else part for part in result)
    return tree_map(from_host, result)


def refuse_mixed_devices(name, args, tensors):
    """A CPU scalar may be read, but not written."""
    if name in COPIES | INDEXING:
        return
    for tensor in tensors:
        if tensor.is_cpu and (tensor.dim() or (name.endswith("_") and tensor is args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def log(name, args, kwargs, stays):
    if not name.startswith("empty"):
        KERNELS.add(name)
    if name in READS:
        WAITS.add("read")
    elif name in COPIES:
        source, arrives = (args[1], is_ours(args[0])) if name == "copy_" else (args[0], stays)
        non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        if is_ours(source) != arrives and not non_blocking:
            WAITS.add("copy to the device" if arrives else "copy to the host")


def twin_of(tensor, name):
    """What the CPU's kernel is given in place of `tensor`."""
    twin = on_host(tensor) if is_ours(tensor) else tensor
    if uses_tf32 and name in PRODUCTS and twin.dtype is torch.float32 and twin.dim() >= 2:
        bits = twin.contiguous().view(torch.int32)
        return ((bits + 0x1000) & ~0x1FFF).view(torch.float32)  # rounded to 10 bits of mantissa
    return twin
