"""Reading from a loss's graph what each of its terms is the mean of.

A loss is taken apart at its sums and constant factors. Each term then ends in a reduction:

- A cross-entropy has saved the total that it divided by.
- A sum is a mean of whatever it is divided by.
- A mean of a selection is over the selected rows. Any other is over the samples, if some dimension
  has as many, and else over its rows.

No value is read from a device.
"""

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._graph import (
    FUNCTION,
    REDUCTIONS,
    RESHAPES,
    SELECTIONS,
    Edge,
    Trail,
    constant_of,
    follow_rows,
    inputs_of,
    is_of_parameters,
    keeps_anything,
    kind_of,
    reduced_dims,
    saved,
    shape_of,
)
from ._torch import HALVES, whole


class Over(enum.IntEnum):
    """What a term is the mean of. The first that a loss has gives the batch its weight."""

    COUNT = 0  # what the data decides: scored tokens, a mask, class weights, a selection
    ROWS = 1  # a size or a Python number, which may stand for the samples or be a count
    SAMPLES = 2
    UNREAD = 3  # it is compiled or fused
    # The rest are no means.
    SUM = 4
    TOTALS = 5  # a function of the batch's totals, as RMSE is
    WEIGHTED_MEANS = 6  # batch means times constants, which a router also takes from the batch


Count = float | Tensor  # a tensor only if it is on a device
Part = tuple[Over, Count]

_MEAN, _SUM = 1, 2  # torch's numbers for `reduction=`
_SUMS = ("Add", "Sub", "Rsub")
# Where these are not linear they are constant, and such a term has no gradient to weigh.
_HANDS_ON = RESHAPES | {"Neg", "NanToNum", "Where", "Clamp", "ClampMin", "ClampMax", "Relu"}
_LINEAR = RESHAPES | {*_SUMS, "Neg", "Mul", "Div", "Sum"}
_MASKS = {"Mul", "Where", "MaskedFill", "NllLoss", "NllLoss2D"}
_CUTS = ("Select", "Unbind")
_DEEPEST = 64  # operations on scalars, apart from sums


class _Above(NamedTuple):
    """What lies between a term and the loss."""

    divisors: tuple[Any, ...] = ()  # numbers and scalars, the nearest last; None if unreadable
    is_per_sample: bool = False  # a divisor is the samples, or a factor is one over them
    has_hidden_factor: bool = False  # a tensor, which may be one over a count
    in_loop: bool = False  # Python has added it to others, or stacked them
    addends: int = 1  # of the nearest such loop
    depth: int = 0


_NOTHING = _Above()


class Reader:
    """Reads the losses of one batch."""

    def __init__(self, samples: int, is_first: bool) -> None:
        self.samples = samples
        self.has_seen_halves = False  # a count in bf16 or fp16, and so rounded
        self._reductions = 0  # that it has met
        self._is_first = is_first  # of the run: signs that may come by chance count only then

    def terms(self, edge: Edge, above: _Above = _NOTHING) -> list[Part]:
        """Those that depend on the batch: no penalty on the parameters, and nothing times 0."""
        node = edge[0]
        kind = kind_of(node)
        reduction = getattr(node, "_saved_reduction", None)
        self._reductions += bool(reduction) or kind in REDUCTIONS
        if reduction == _MEAN and kind.startswith("NllLoss"):
            total = saved(node, "total_weight")
            if total is None:
                return [(Over.UNREAD, self.samples)]
            return [self._counted(Over.COUNT, total, node.next_functions[0], above)]
        if reduction == _MEAN or kind == "Mean":
            return self._of_reduction(edge, above, is_mean=True)
        if reduction == _SUM or kind in ("Sum", "Nansum"):
            return self._of_reduction(edge, above, is_mean=False)
        if above.depth > _DEEPEST:
            return [(Over.UNREAD, self.samples)]

        above, inputs = above._replace(depth=above.depth + 1), inputs_of(edge)
        if kind in _SUMS:
            return self._of_addends(edge, above)
        if kind in _HANDS_ON:
            return [part for each in inputs for part in self.terms(each, above)]
        if len(inputs) == 1 and (kind == "Mul" or (kind == "Div" and _has_divisor(node))):
            if kind == "Mul" and _is_number(factor := constant_of(node)) and not factor:
                return []
            return self.terms(inputs[0], self._below_constant(node, above))
        return self._of_function(edge, kind, above)

    def _of_addends(self, edge: Edge, above: _Above) -> list[Part]:
        """Without recursion, as `sum()` may have chained thousands."""
        addends, stack, starts_at_zero = [], [edge], False
        while stack:
            if kind_of((edge := stack.pop())[0]) in _SUMS:
                inputs = inputs_of(edge)
                starts_at_zero |= len(inputs) == 1
                stack += reversed(inputs)
            else:
                addends.append(edge)
        if starts_at_zero or len(addends) > 2:
            above = above._replace(in_loop=True, addends=len(addends))
        return [part for addend in addends for part in self.terms(addend, above)]

    def _below_constant(self, node: Any, above: _Above) -> _Above:
        """Note what this Mul or Div does to all beneath it."""
        constant = constant_of(node)
        if isinstance(constant, Tensor) and constant.numel() > 1:
            return above
        if kind_of(node) == "Div":
            if isinstance(constant, Tensor) and not constant.is_cpu:
                _keep_zero_harmless(node, constant)
            return self._divided(above, constant)
        if not _is_number(constant):
            return above._replace(has_hidden_factor=True)
        if math.isclose(abs(constant) * self.samples, 1):
            # A term's coefficient of 1 is no sign of a loop over one sample.
            return above._replace(is_per_sample=True, in_loop=above.in_loop and self.samples > 1)
        return above

    def _divided(self, above: _Above, divisor: Any) -> _Above:
        # Nor is a divisor of 1 beneath one of several addends, as in `sum(x / 2**i ...)`.
        may_be_samples = _is_number(divisor) and (above.addends == 1 or self.samples > 1)
        is_per_sample = above.is_per_sample or (may_be_samples and divisor == self.samples)
        return above._replace(divisors=(*above.divisors, divisor), is_per_sample=is_per_sample)

    def _of_function(self, edge: Edge, kind: str, above: _Above) -> list[Part]:
        """A scalar that is not linear in its inputs."""
        inputs = inputs_of(edge)
        if is_of_parameters(edge):
            return []
        if kind in (FUNCTION, "CopySlices"):
            return [(Over.UNREAD, self.samples)]
        if above.is_per_sample:  # as in `x.norm() ** 2 / len(x)`
            return [(Over.SAMPLES, self.samples)]
        if kind in REDUCTIONS:
            return [(Over.TOTALS, 0.0)]
        if any(math.prod(shape_of(each)) != 1 for each in inputs):  # it picks or makes one number
            return [(Over.SAMPLES, self.samples)]
        of_batch = [each for each in inputs if not is_of_parameters(each)]
        if len(of_batch) == 1 and (kind == "Mul" or (kind == "Div" and of_batch == inputs[:1])):
            return self.terms(of_batch[0], above)  # the other is a learned coefficient
        reductions = self._reductions
        for each in of_batch:
            self.terms(each, above)
        has_reduced = self._reductions > reductions
        return [(Over.TOTALS, 0.0) if has_reduced else (Over.SAMPLES, self.samples)]

    def _of_reduction(self, edge: Edge, above: _Above, *, is_mean: bool) -> list[Part]:
        samples, below = self.samples, inputs_of(edge)[0]
        trail = follow_rows(below, samples)
        shapes, kind = trail.shapes, trail.kind
        if is_mean and kind == "Addmm" and shapes[0] == shapes[-1]:
            return [self._counted(Over.ROWS, shapes[0][0], below, above)]  # the usual case
        if kind != "Addmm" and is_of_parameters(below):
            return []
        for node in trail.passed:
            if kind_of(node) not in _LINEAR:
                break
            if kind_of(node) == "Div" and _has_divisor(node):
                above = self._below_constant(node, above)
            elif kind_of(node) == "Mul" and len(inputs_of((node, 0))) == 1:
                if _is_number(factor := constant_of(node)):
                    if not factor:
                        return []
                    above = self._below_constant(node, above)

        if kind in ("Stack", "Cat") and _joins_scalars(trail.end):
            scalars = inputs_of(trail.end)
            above = self._divided(above, math.prod(shapes[0])) if is_mean else above
            above = above._replace(in_loop=True, depth=above.depth + 1)
            return [part for each in scalars for part in self.terms(each, above)]
        if kind == "CopySlices" and not _has_samples(shapes, samples):
            return [(Over.UNREAD, samples)]
        if kind in REDUCTIONS and not (is_mean and _has_samples(shapes, samples)):
            if self._is_of_one_sample(below, above):
                return [(Over.ROWS, samples)]
            return self._of_reduced(trail, above)
        if is_mean:
            return [self._rows(trail, above)]
        if 0 in shapes[0] and not above.divisors and not self._is_first:
            return []  # loops write that for a mean over nothing
        return [self._of_sum(edge, trail, above)]

    def _of_reduced(self, trail: Trail, above: _Above) -> list[Part]:
        """The batch has been reduced further down, as in `x.mean(0).sum()`."""
        kinds = {kind_of(node) for node in trail.passed}
        if not kinds <= _LINEAR or trail.kind not in ("Mean", "Sum", "Nansum"):
            return [(Over.TOTALS, 0.0)]
        terms = self.terms(trail.end, above._replace(depth=above.depth + 1))
        for node in trail.passed:
            if kind_of(node) in ("Mul", "Div"):
                if len(inputs_of((node, 0))) == 2:
                    return [(Over.TOTALS, 0.0)]
                constant = constant_of(node)
                if isinstance(constant, Tensor) and constant.numel() > 1:
                    if kind_of(node) == "Div" or terms[0][0] is not Over.SUM:
                        return [(Over.WEIGHTED_MEANS, 0.0)]
        return terms

    def _rows(self, trail: Trail, above: _Above) -> Part:
        """What a mean is over."""
        samples, shapes, rows = self.samples, trail.shapes, trail.shapes[-1][:1]
        if trail.kind in SELECTIONS and rows and _picks_rows(trail.end[0]):
            return self._counted(Over.COUNT, rows[0], trail.end, above)
        if trail.kind in ("Addmm", "Mm"):  # its columns are features, however many they are
            shapes = [rows if shape == shapes[-1] else shape for shape in shapes]
        if trail.kind == "Cat" and all(_is_batch(each, samples) for each in inputs_of(trail.end)):
            return Over.SAMPLES, samples
        if trail.kind == FUNCTION or not rows:
            return Over.SAMPLES, samples
        if _has_samples(shapes, samples):
            # In another batch these might be a different number of rows, such as a graph's nodes.
            is_flat = rows == [samples] and max(map(len, shapes)) <= 2
            return Over.ROWS if is_flat else Over.SAMPLES, samples
        return self._counted(Over.ROWS, rows[0], trail.end, above)

    def _of_sum(self, edge: Edge, trail: Trail, above: _Above) -> Part:
        """A sum is the mean of what it is divided by."""
        divisors, samples = above.divisors, self.samples
        kinds = {kind_of(node) for node in (edge[0], *trail.passed)}
        is_masked = not kinds.isdisjoint(_MASKS) or trail.kind in SELECTIONS
        is_hidden = any(each is None for each in divisors)
        if is_hidden or not divisors:
            if above.is_per_sample:
                return Over.SAMPLES, samples
            return Over.UNREAD if is_hidden or above.has_hidden_factor else Over.SUM, samples
        if above.is_per_sample and all(map(_is_number, divisors)):
            if not is_masked and trail.shapes[-1][:1] == [samples]:  # the rest are its other sizes
                return Over.ROWS, samples
        if is_masked and not _is_number(divisors[-1]):
            divisors = divisors[-1:]  # the mask's sum; what divides that mean is a coefficient
        count = divisors[0] if len(divisors) == 1 else math.prod(divisors)
        if not _is_number(count):
            if type(count) is Tensor and (
                not count.is_cpu or count == 1
            ):  # as `clamp(min=1)` gives
                is_scored = 0 not in trail.shapes[0] and keeps_anything([edge[0], *trail.passed])
                count = count * ((count != 1) | is_scored)
            return self._counted(Over.COUNT, count, edge, above)
        if self._is_first and not is_masked:  # a number that is no multiple of a size only scales
            sizes = [samples, *(shape[0] for shape in trail.shapes if shape)]
            if all(size and count % size for size in sizes):
                return Over.SUM, samples
        return self._counted(Over.ROWS, count, edge, above)

    def _counted(self, over: Over, count: Any, edge: Edge, above: _Above) -> Part:
        """A term with a count, unless it is one sample's, and the loss is the mean of those."""
        if self._is_of_one_sample(edge, above):
            return Over.ROWS, self.samples
        if isinstance(count, Tensor):
            count = whole(count)
            self.has_seen_halves |= count.dtype in HALVES
            if not count.is_cpu:
                return over, count.reshape(())
        return over, float(count)

    def _is_of_one_sample(self, edge: Edge, above: _Above) -> bool:
        """As in a loop over the samples. Each of several heads' terms is of all of them."""
        if not (above.in_loop and above.is_per_sample):
            return False
        trail = follow_rows(edge if shape_of(edge) else inputs_of(edge)[0], 0)
        if trail.kind in SELECTIONS:
            trail = follow_rows(inputs_of(trail.end)[0], 0)
        is_cut = any(kind_of(node) in _CUTS for node in (*trail.passed, trail.end[0]))
        has_all = any(len(shape) > 2 and shape[0] == self.samples for shape in trail.shapes)
        return self.samples <= 1 or is_cut or not has_all


def is_plain_mean(node: Any, samples: int) -> bool:
    """The simplest loss, in short: one of torch's, on a linear layer with a row for each sample."""
    if getattr(node, "_saved_reduction", None) != _MEAN or "NllLoss" in type(node).__name__:
        return False
    layer = node.next_functions[0][0]
    return type(layer).__name__ == "AddmmBackward0" and shape_of((layer, 0))[0] == samples > 0


def has_bare_mean(edge: Edge) -> bool:
    """Whether some term of a loss is a mean over the batch, with no factor."""
    stack = [edge]
    while stack:
        edge = _without_reshapes(stack.pop())
        if kind_of(edge[0]) in _SUMS:
            stack += inputs_of(edge)
        elif _is_mean_operation(edge) and not is_of_parameters(edge):
            return True
    return False


def divides_a_mean_by(edge: Edge, number: int) -> bool:
    node = _without_reshapes(edge)[0]
    if kind_of(node) != "Div" or not _has_divisor(node):
        return False
    divisor, below = constant_of(node), _without_reshapes(node.next_functions[0])
    return _is_number(divisor) and divisor == number and _is_mean_operation(below)


def _is_mean_operation(edge: Edge) -> bool:
    return kind_of(edge[0]) == "Mean" or getattr(edge[0], "_saved_reduction", None) == _MEAN


def _without_reshapes(edge: Edge) -> Edge:
    while kind_of(edge[0]) in RESHAPES and (inputs := inputs_of(edge)):
        edge = inputs[0]
    return edge


def _is_number(constant: Any) -> bool:
    return isinstance(constant, (int, float))


def _has_divisor(node: Any) -> bool:
    """Whether this Div divides something with a graph by a constant."""
    return [each is not None for each, _ in node.next_functions] in ([True], [True, False])


def _has_samples(shapes: list[list[int]], samples: int) -> bool:
    return any(samples in shape for shape in shapes)


def _is_batch(edge: Edge, samples: int) -> bool:
    trail = follow_rows(edge, samples)
    return trail.shapes[0][0] == samples and trail.kind not in ("Slice", *SELECTIONS)


def _joins_scalars(edge: Edge) -> bool:
    return all(math.prod(shape_of(each)) == 1 for each in inputs_of(edge))


def _picks_rows(node: Any) -> bool:
    """Not so for `q[:, rows, actions]`, whose first dimension may be an ensemble's."""
    indices = getattr(node, "_raw_saved_indices", [None])
    if getattr(indices[-1], "unpack_hook", None) is None and kind_of(node) == "Index":
        return node._saved_indices[0] is not None
    return kind_of(node) != "IndexSelect" or reduced_dims(node, 2) == [0]


def _keep_zero_harmless(node: Any, divisor: Tensor) -> None:
    """A count of 0 adds nothing. The host cannot know of it, so the backward must see to that."""

    def without_nan(grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return None if grads[0] is None else torch.where(divisor == 0, 0, grads[0]), *grads[1:]

    node.register_hook(without_nan)
