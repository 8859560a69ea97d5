"""A second torch device, "other", with real numbers: plain tensors on the PrivateUse1 key.

Its memory is the host's and its kernels are the CPU's, but torch treats it as an accelerator:
`type(tensor) is Tensor`, `is_cpu` is False, and backward runs on a device thread. As CUDA does,
it refuses mixed devices, and it logs what would block the host. It has no streams, second index,
pinned memory or sparse tensors, and it says nothing of time. Its tensors crash DataLoader workers,
and an exception from Python code inside its backward aborts the process.

Installing it changes a process for good, so only the processes of `launch` do that.
"""

from torch.utils import backend_registration

from tests.support.stand_in import autocast, backend, collectives, kernels, memory

NAME = memory.NAME
AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
LIBRARIES = []  # torch drops the kernels of a library that nobody holds


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend.DeviceModule())
    backend.allow_generators()
    memory.teach_storages()
    LIBRARIES.extend([kernels.register(), collectives.register(), *autocast.register()])
