"""The tensors that a function returns, alone or in tuples and mappings, and joining them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._batches import fields_of, with_own_containers
from .._errors import AccumulationError
from .cutting import Rows, select

Named = dict[str, Tensor]  # by the name that a message would give each


def tensors_in(outputs: Any, name: str) -> Named:
    """It raises for anything but tensors and None."""
    if outputs is None:
        return {}
    if isinstance(outputs, Tensor):
        return {name: outputs}
    fields = fields_of(outputs)
    if fields is None:
        raise TypeError(
            f"{name} is a {type(outputs).__name__}, and has no row for each sample. Return only "
            "tensors, alone or in a tuple or a mapping (for transformers, pass use_cache=False)."
        )
    found: Named = {}
    for key, value in fields.items():
        found |= tensors_in(value, f"{name}[{key!r}]")
    return found


def with_tensors(outputs: Any, tensors: Iterator[Tensor]) -> Any:
    """The same structure, with other tensors in the order of `tensors_in`."""
    return with_own_containers(outputs, lambda _: next(tensors))


def rows_in(outputs: Any, rows: int) -> Named:
    """The tensors of one chunk's outputs. Each has that chunk's rows, or is a scalar."""
    found = tensors_in(outputs, "output")
    for name, tensor in found.items():
        if tensor.dim() and len(tensor) != rows:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} for a chunk of {rows} rows, so the "
                "outputs cannot be joined. Return only tensors with a row for each sample."
            )
    if found and not any(tensor.dim() for tensor in found.values()):
        raise not_rows(next(iter(found)))
    return found


def not_rows(name: str) -> ValueError:
    return ValueError(
        f"{name} is a scalar, and has no row for each sample. Return what the loss is computed "
        "from, and compute the loss afterwards."
    )


def joined(parts: list[Named], plan: list[Rows], *, compares: bool) -> Iterator[Tensor]:
    """Each tensor for the whole batch, in the batch's order. A repeated chunk gives no rows."""
    for part in parts:
        if differing := part.keys() ^ parts[-1].keys():
            raise ValueError(
                f"{min(differing)} is a tensor for some chunks only, so the chunks' outputs cannot "
                "be joined. Return the same structure for every chunk."
            )
    real = plan.index(plan[-1]) + 1
    order = [row for rows in plan[:real] for row in rows]
    places = sorted(range(len(order)), key=order.__getitem__)
    for name, last in parts[-1].items():
        tensors = [part[name] for part in parts]
        if not last.dim():  # such as CLIP's temperature
            if compares and not torch.equal(torch.stack(tensors), last.expand(len(parts))):
                raise not_rows(name)
            yield last.clone()
            continue
        if len(shapes := sorted({tuple(tensor.shape[1:]) for tensor in tensors})) > 1:
            raise ValueError(
                f"A row of {name} has shape {shapes[0]} in one chunk and {shapes[-1]} in another, "
                "so they cannot be joined. Pool over the tokens inside the function, or pad them."
            )
        whole = torch.cat(tensors[:real] + [repeat[:0] for repeat in tensors[real:]])
        yield whole if places == sorted(places) else select(whole, places)


def check_same_outputs(first: Named, second: Named) -> None:
    for name, old in first.items():
        new = second.get(name)
        if new is None or new.shape != old.shape or _differ(old, new.detach()):
            raise AccumulationError(
                f"The function gave another {name} when it ran again on the same chunk, so the "
                "gradient would belong to other outputs than the loss. Draw random numbers from "
                "the global generators or before the call, do not edit the chunk in place, and "
                "change nothing that the function reads until after micro.backward()."
            )


def _differ(old: Tensor, new: Tensor) -> bool:
    if old.is_meta or torch.equal(old, new):
        return False
    if not (old.is_floating_point() or old.is_complex()):
        return True
    # Kernels may add in no fixed order, and fp32 outputs may have been through bf16 or TF32.
    tolerance = 1e-5 if old.dtype is torch.float64 else 0.05
    size = old.abs().nan_to_num(0, 0).max()
    return bool(((new - old).abs() > tolerance * size).any())
