"""The stand-in's tensors, which are views of the host's memory under another device's name."""

import torch

NAME = "other"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

has_float64 = True


def is_ours(tensor_or_storage):
    return tensor_or_storage.device.type == NAME


def point(view, tensor):
    """Make `view` show `tensor`'s memory, whichever devices they are on."""
    owner = tensor.untyped_storage()
    device = torch.device(NAME, 0) if is_ours(view) else view.device
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), device, owner.nbytes()
    )
    storage.owner = getattr(owner, "owner", owner)  # a bare pointer keeps nothing alive
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNEL, view, storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def on_host(tensor):
    """The same memory as a CPU tensor. It counts as no wait."""
    return point(torch.empty(0, dtype=tensor.dtype, device="cpu"), tensor)


def on_device(tensor):
    """The same memory as a tensor of the stand-in."""
    if tensor.dtype is torch.float64 and not has_float64:
        raise TypeError("This device has no float64")
    return point(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def storage_on_device(storage):
    return on_device(
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    ).untyped_storage()


def teach_storages():
    """A Python backend has no allocator, which deepcopy, FSDP2 and `torch.load` would use."""
    clone, resize = torch.UntypedStorage.clone, torch.UntypedStorage.resize_

    def clone_any(storage):
        return storage_on_device(storage.owner.clone()) if is_ours(storage) else clone(storage)

    def resize_any(storage, size):
        return storage if is_ours(storage) else resize(storage, size)  # so FSDP2 frees nothing

    def location_of(storage):
        return str(storage.device) if is_ours(storage) else None

    def restore(storage, location):
        return storage_on_device(storage) if location.startswith(NAME) else None

    torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = clone_any, resize_any
    torch.serialization.register_package(0, location_of, restore)
