"""What autograd's graph shows of one tensor: its shape, its constants, and where its rows are from.

All of it rests on attributes of torch's nodes, which tests/compat/test_private.py pins.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

Edge = tuple[Any, int]  # a node, and which of its outputs
Shape = list[int]

FUNCTION = "Function"  # the kind of a node that hides what it computes: compiled, fused or custom
HAS_ROWS = "_accumctx_has_rows"  # marks a leaf that stands for activations, and is no parameter
RESHAPES = frozenset(
    "View UnsafeView ReshapeAlias Squeeze Unsqueeze Expand Alias Clone ToCopy T Transpose "
    "Permute".split()
)
REDUCTIONS = frozenset(
    "Mean Sum Nansum LinalgVectorNorm Norm Var Std Logsumexp Max Min Amax Amin".split()
)
SELECTIONS = frozenset(["Index", "IndexSelect", "MaskedSelect"])
_LAYERS = frozenset(["Addmm", "Mm", "Bmm", "Convolution", "Embedding"])
_HANDS_ON = ("_DDPSinkBackward", "BackwardHookFunctionBackward")  # each input, unchanged
_NEAR = 16  # nodes; a loss is a few operations, and beneath them lies the model
_NARROW = {
    torch.int64: torch.zeros((), dtype=torch.int8, device="cpu"),
    torch.float64: torch.zeros((), dtype=torch.float16, device="cpu"),
}
_kinds: dict[type, str] = {}


def kind_of(node: Any) -> str:
    """The operation's name, such as "Mean" for a MeanBackward0."""
    if (kind := _kinds.get(type(node))) is None:
        if isinstance(node, BackwardCFunction):  # not kept, as each compilation makes a class
            return "Alias" if type(node).__name__ in _HANDS_ON else FUNCTION
        name = type(node).__name__
        kind = _kinds[type(node)] = FUNCTION if "Function" in name else name.split("Backward")[0]
    return kind


def shape_of(edge: Edge) -> Shape:
    shape: Shape = edge[0]._input_metadata[edge[1]].shape
    return shape


def inputs_of(edge: Edge) -> list[Edge]:
    """Those that have a graph."""
    node, number = edge
    inputs = node.next_functions
    if type(node).__name__ in _HANDS_ON:
        inputs = inputs[number : number + 1]
    return [each for each in inputs if each[0] is not None]


def saved(node: Any, name: str) -> Any:
    """What a node has saved for its backward. None if reading it would disturb that backward.

    A checkpoint would run its forward again, and an offloader may hand each tensor out only once.
    """
    hook = getattr(getattr(node, "_raw_saved_" + name, None), "unpack_hook", None)
    if hook is None or getattr(hook, "__qualname__", "").startswith("save_on_cpu"):
        return getattr(node, "_saved_" + name, None)
    return None


def constant_of(node: Any) -> Any:
    """The operand with no graph, of a Mul or a Div that has one: a number, a tensor, or None."""
    constant = saved(node, "other" if node.next_functions[0][0] is not None else "self")
    if type(constant) is Tensor and (narrow := _NARROW.get(constant.dtype)) is not None:
        # torch saves a Python number as a tensor, but one that still gives way in promotion.
        if torch.result_type(constant, narrow) is narrow.dtype:
            return constant.tolist()
    return constant


def last_factor(loss: Tensor, *, summed: bool = False) -> Any:
    """The constant `c`, if `loss` is `x * c` or, with `summed`, `(x * c).sum()`."""
    node: Any = loss.grad_fn
    if summed and kind_of(node) == "Sum":
        node = node.next_functions[0][0]
    is_scaled = type(node).__name__ == "MulBackward0" and node.next_functions[1][0] is None
    return saved(node, "other") if is_scaled else None


def keeps_anything(nodes: list[Any]) -> Any:
    """Whether the first mask among these nodes lets anything through; True if none is seen."""
    for node in nodes:
        if kind_of(node).startswith("NllLoss") and (labels := saved(node, "target")) is not None:
            return (labels != _signed(node._saved_ignore_index)).any()
        if kind_of(node) == "Mul" and len(inputs_of((node, 0))) == 1:
            if isinstance(mask := constant_of(node), Tensor) and mask.dim():
                return mask.any()
    return True


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63  # torch hands -1 back as an unsigned number


def reduced_dims(node: Any, rank: int) -> list[int]:
    """The dimensions that a reduction takes from an input of this rank."""
    dims = getattr(node, "_saved_dim", None)
    if not rank or dims is None or dims == ():
        return list(range(rank))
    return [_signed(dim) % rank for dim in (dims if type(dims) is tuple else [dims])]


class Trail(NamedTuple):
    """The way from a tensor down through the operations that keep its rows."""

    passed: list[Any]  # the nodes
    shapes: list[Shape]  # of their outputs, and of the end's
    end: Edge  # where the rows were made, picked or reduced
    kind: str  # of the end


def follow_rows(edge: Edge, samples: int) -> Trail:
    passed: list[Any] = []
    shapes = [shape_of(edge)]
    while True:
        kind, shape = kind_of(edge[0]), shapes[-1]
        if kind in _ENDS or len(passed) == _NEAR:
            break
        if kind in REDUCTIONS and reduces_batch(edge[0], samples):
            break
        inputs = inputs_of(edge)
        if len(inputs) == 2 and is_of_parameters(inputs[0]):  # such as learned task weights
            inputs.reverse()
        for below in inputs:
            found = shape_of(below)
            if (found and found[:1] == shape[:1]) or math.prod(found) == math.prod(shape):
                break
        else:
            break
        passed.append(edge[0])
        shapes.append(found)
        edge = below
    return Trail(passed, shapes, edge, kind)


_ENDS = _LAYERS | SELECTIONS | {FUNCTION, "Stack", "Cat", "CopySlices"}


def reduces_batch(node: Any, samples: int) -> bool:
    """Whether a reduction is over the rows, or is a mean over samples that come second."""
    shape = shape_of(node.next_functions[0])
    dims = reduced_dims(node, len(shape))
    return 0 in dims or (kind_of(node) == "Mean" and 1 in dims and shape[1] == samples)


def is_of_parameters(edge: Edge) -> bool:
    """Whether a tensor is made of parameters alone, as a penalty on them is.

    Data comes in at a layer or a lookup, or is spread over a parameter.
    """
    stack, seen = [(edge, 0)], set()
    while stack:
        edge, depth = stack.pop()
        if edge in seen:
            continue
        seen.add(edge)
        kind, inputs, size = kind_of(edge[0]), inputs_of(edge), math.prod(shape_of(edge))
        if kind == "AccumulateGrad" and hasattr(edge[0].variable, HAS_ROWS):
            return False
        if kind in _LAYERS or kind in SELECTIONS:
            if kind != "Mm" or len(inputs) < 2:  # W @ W.T is one
                return False
        elif depth > _NEAR or (kind == FUNCTION and len(inputs) > 1):
            return False
        elif inputs and kind != "Expand" and size > sum(map(math.prod, map(shape_of, inputs))):
            return False
        stack += [(each, depth + (size > 1)) for each in inputs]
    return True


def compares_samples(loss: Edge, counts: tuple[int, ...]) -> bool:
    """Whether all of a samples-by-samples product of two activations reaches the loss.

    Its rows may be two views of each sample, and its columns several kinds of candidate.
    """
    level = {loss}
    for _ in range(_NEAR):
        for edge in level:
            if kind_of(edge[0]) == "Mm" and len(sides := inputs_of(edge)) == 2:
                rows, columns = shape_of(edge)
                is_joined = follow_rows(sides[1], 0).kind in ("Cat", FUNCTION)
                if any(rows in (count, 2 * count) for count in counts) and rows:
                    if columns == rows or (is_joined and not columns % rows):
                        if not any(map(is_of_parameters, sides)):
                            return True
        level = {e for edge in level if kind_of(edge[0]) not in _PICKS for e in inputs_of(edge)}
    return False


_PICKS = _LAYERS | {FUNCTION, "Diagonal", "Index", "Gather"}
