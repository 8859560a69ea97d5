"""`evaluate`: a whole pass's numbers, with no trace left for the training around it."""

import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DistributedSampler

from ._arguments import as_metrics, as_parts, as_weight
from ._batches import checksum, owned, with_own_containers
from ._data import END, Failure, Source, loaders, source_for
from ._data.repeats import sampler_pads
from ._distributed.fsdp import fsdp_among
from ._distributed.group import copy_from_first_rank
from ._distributed.peers import Peers
from ._distributed.ranks import Occasion, Ranks
from ._errors import AccumulationError
from ._loader import AccumulationLoader
from ._meter import LOSS, results
from ._metrics import Metric, Sums, add_to, on_host, one_number
from ._model import Model
from ._randomness import forked, seed
from ._snapshots import SavedValues, leaving_no_trace
from ._torch import world


def evaluate(
    model: nn.Module | Iterable[nn.Module | Tensor],
    loss_fn: Callable[[Any, Any], tuple[Any, ...]],
    loader: Iterable[Any],
    *,
    group: dist.ProcessGroup | None = None,
) -> dict[str, Any]:
    """The loss and the metrics that all of `loader` would give as one batch.

    It runs in eval mode and under `no_grad`, and may be called anywhere in a window.

    >>> def loss_fn(model, x):
    ...     return model(x).mean(), None, {"largest": (x.max(), "max")}
    >>> evaluate(nn.Identity(), loss_fn, torch.arange(5.0).split(4))
    {'loss': 2.0, 'largest': 4.0}

    Args:
        model: As for `accumulate`. Under DDP or FSDP, all its ranks must make the call.
        loss_fn: `loss_fn(model, batch)` returns `(loss, weight)` or `(loss, weight, metrics)`. A
            weight of None means the batch's samples. A metric may also be `(rows, "cat")`.
        loader: Any iterable, wrapped or not. On several ranks, this rank's share.
        group: The ranks, where neither the model nor the loader reveals them.
    """
    bar: Any = loader if type(loader).__module__.startswith("tqdm") else None
    loader = loader if bar is None else bar.iterable  # which shows its repeats and its ranks
    if isinstance(loader, AccumulationLoader):
        source, peers = loader._source, loader._run.peers
    else:
        source, peers = source_for(loader), Peers(None)
    parts = Model(as_parts(model), None, 0, Peers(None, ignores_other_processes=True))
    parts.history.first_snapshot = -1  # so that no large buffer is copied
    evaluators = _Evaluators(parts, source.loader, group, peers)

    share = _Share()
    with leaving_no_trace(parts), ExitStack() as undo:
        _switch_to_evaluation(parts, undo)
        evaluators.prepare(undo)
        if bar is not None:
            undo.enter_context(bar)
        try:
            for batch, samples in _batches(source, evaluators, share, undo):
                result = loss_fn(model, batch)
                if samples is not None:
                    share.add(result, samples)
                    if bar is not None:
                        bar.update()
        except Exception:
            evaluators.give_up()
            raise
    share.sums = on_host(share.sums)  # which also waits for the rows' copies

    all_shares = [share] if evaluators.ranks is None else evaluators.ranks.exchange(share)
    # Ranks that have all read the whole set would count each sample once for each of them.
    if share.first_batch and len({(each.first_batch, each.batches) for each in all_shares}) == 1:
        all_shares = all_shares[:1]
    return _results(all_shares)


def _switch_to_evaluation(model: Model, undo: ExitStack) -> None:
    def restore(modes: list[tuple[nn.Module, bool]]) -> None:
        for module, mode in modes:  # by the method, in which LoRA may merge its weights
            if module.training != mode:
                module.train(mode)

    undo.callback(restore, [(module, module.training) for module in model.modules])
    for root in model.roots:
        root.eval()
    undo.enter_context(torch.no_grad())
    # An enclosing autocast would keep casts that have no graph, for training to use.
    undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)


class _Evaluators:
    """The ranks: who they are, how they keep in step, and what their wrappers must get back."""

    def __init__(self, model: Model, loader: Any, group: Any, peers: Peers) -> None:
        modules, shares = model.modules, loaders.shares_of(loader)
        self._ddps: list[Any] = [m for m in modules if isinstance(m, DistributedDataParallel)]
        self._fsdp, device = fsdp_among(modules), next(iter(model.devices()), None)
        ranks = peers.ranks or peers.group
        if group is not None:
            ranks = Ranks.of_group(group, device)
        elif self._fsdp is not None:
            ranks = self._fsdp.ranks
        elif self._ddps:
            ranks = Ranks.of_group(self._ddps[0].process_group, device)
        elif ranks is None and shares == world()[1] > 1:
            ranks = Ranks.of_group(dist.group.WORLD, device)
        elif ranks is None and world()[1] > 1 and shares != 1:
            raise AccumulationError(
                "Neither the model nor the loader shows which ranks share this evaluation. Pass "
                "group=dist.group.WORLD, or the data-parallel group. For one rank to evaluate "
                "alone, pass a group that has only that rank."
            )
        self.ranks = ranks if ranks is not None and ranks.size > 1 else None
        self.meet_in_forward = self.ranks is not None and self._fsdp is not None
        self._has_stopped = False  # by an error that all ranks know of

    def prepare(self, undo: ExitStack) -> None:
        """Until `undo` closes, the wrappers may be used without a trace."""
        if self._fsdp is not None:
            self._fsdp.keep_sharding(undo)
        for ddp in self._ddps:
            # A forward with no graph would spend the broadcast that the next window is owed.
            is_owed = ddp.require_forward_param_sync
            undo.callback(setattr, ddp, "require_forward_param_sync", is_owed)
            ddp.require_forward_param_sync = False
        if self.ranks is not None:
            self._vote(has_batch=True, has_spare=True)  # or a missing rank would go unnoticed
            if buffers := [buffer for ddp in self._ddps for buffer in ddp.modules_buffers]:
                undo.callback(SavedValues(buffers).restore)
                copy_from_first_rank(self.ranks, buffers)

    def go_on(self, *, has_batch: bool, has_spare: bool) -> bool:
        """Whether this rank is to take another batch. Under FSDP it must if any other does."""
        if self.meet_in_forward or (self.ranks is not None and not has_batch):
            return self._vote(has_batch=has_batch, has_spare=has_spare)
        return has_batch

    def give_up(self) -> None:
        """Make the other ranks raise where they wait for this one."""
        if self.ranks is not None and not self._has_stopped:
            if self.meet_in_forward:  # the others may be in a forward, and the vote then aborts
                traceback.print_exc()
            with suppress(AccumulationError):  # this rank has a better one to raise
                self._vote(has_batch=False, has_spare=True, has_failed=True)

    def _vote(self, *, has_batch: bool, has_spare: bool, has_failed: bool = False) -> bool:
        assert self.ranks is not None
        self._has_stopped = True
        rows = self.ranks.gather_numbers(Occasion.EVALUATING, [has_batch, has_spare, has_failed])
        batches, spares, failures = zip(*rows, strict=True)
        if any(failures):
            raise AccumulationError(
                f"Rank {self.ranks.members[failures.index(True)]} raised an error in evaluate(). "
                "That rank's error gives the cause."
            )
        if any(batches) and not all(spares):
            raise AccumulationError(
                f"Rank {self.ranks.members[spares.index(False)]} has no batch to evaluate, but "
                "under FSDP every rank must run the model. Share the set out with a "
                "DistributedSampler or a WindowSampler, whose repeats evaluate() leaves out."
            )
        self._has_stopped = False
        return any(batches)


def _batches(
    source: Source, evaluators: _Evaluators, share: "_Share", undo: ExitStack
) -> Iterator[tuple[Any, int | str | None]]:
    """Each with its samples, or why they cannot be counted. None marks one that counts nothing."""
    loader, spare = source.loader, END
    undo.callback(loaders.restore_randomness, loader, loaders.generator_states(loader))
    undo.enter_context(loaders.at_epochs(loader, loaders.sampler_epochs(loader)))
    hidden = loaders.read_by(loader, DistributedSampler)
    may_reach_end = hidden is not None and type(loader) is not itertools.islice
    if may_reach_end and sampler_pads(hidden, loaders.read_by(loader, BatchSampler)):
        raise AccumulationError(
            f"This {type(loader).__name__} hides a DistributedSampler, whose repeats would count "
            "twice. Pass evaluate() the DataLoader itself, and change its batches in loss_fn."
        )
    if evaluators.ranks is not None and loaders.has_default_sampler(loader) and loader.batch_size:
        with forked():  # so that no shuffle or mask hides that the ranks have the same data
            seed(0)
            first = range(min(len(loader.dataset), loader.batch_size))
            share.first_batch = checksum(loaders.load(loader, [*first])) if first else 0
    reader = source.open()
    undo.callback(source.close, reader)
    reader.check_repeats()
    while True:
        if type(batch := reader.take()) is Failure:
            raise batch.release()
        if spare is END and batch is not END and evaluators.ranks is not None:
            spare = owned(batch)
        if not evaluators.go_on(has_batch=batch is not END, has_spare=spare is not END):
            return
        if batch is not END and not reader.is_filler:
            yield batch, source.count(batch, reader)
        elif evaluators.meet_in_forward:
            yield owned(spare), None


@dataclass
class _Share:
    """What one rank has found."""

    sums: Sums = field(default_factory=dict)
    rows: dict[str, list[Any]] = field(default_factory=dict)  # each batch's, by name
    batches: int = 0
    first_batch: int = 0  # a checksum, where the ranks may have read the same data

    def add(self, result: Any, samples: int | str) -> None:
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise TypeError(
                "loss_fn must return (loss, weight) or (loss, weight, metrics), as without a graph "
                "the loss does not show what it is the mean of. Give that as the weight, such as "
                f"(labels != -100).sum(), or None for the batch's samples. Got {result!r}."
            )
        loss, weight, given = (*result, None)[:3]
        if weight is None and isinstance(samples, str):
            raise AccumulationError(
                f"The samples in this batch cannot be counted: {samples}. Have loss_fn return "
                "their number as the weight, in place of None."
            )
        weight = one_number("weight", samples if weight is None else weight)
        weight = weight if isinstance(weight, Tensor) else as_weight(weight)

        rows = {}
        if isinstance(given, Mapping):
            rows = {name: each[0] for name, each in given.items() if _is_cat(each)}
            given = {name: each for name, each in given.items() if name not in rows}
        metrics = {} if given is None else as_metrics(given, torch.float32)
        for name, each in rows.items():
            self.rows.setdefault(name, []).append(_copied_to_host(name, each))
            # A number on the rows' device, so that reading the sums waits for that copy.
            is_on_device = isinstance(each, Tensor) and not each.is_cpu
            mark = each.new_zeros((), dtype=torch.float32) if is_on_device else 0.0
            metrics[name] = Metric(mark, None, torch.float32, "cat")
        metrics[LOSS] = Metric(one_number("loss", loss), None, torch.float32)
        add_to(self.sums, {name: metric.as_sum(weight) for name, metric in metrics.items()})
        self.batches += 1


def _is_cat(metric: Any) -> bool:
    return isinstance(metric, tuple) and [*map(type, metric[1:])] == [str] and metric[1] == "cat"


def _copied_to_host(name: str, rows: Any) -> Tensor | list[Any]:
    if isinstance(rows, Tensor) and rows.dim():
        return rows.detach().to("cpu", non_blocking=True, copy=True)
    if not isinstance(rows, (list, tuple)):
        raise TypeError(
            f'The "cat" metric {name!r} must be a tensor or a list with a row for each sample, '
            f"got {rows!r}."
        )
    return [with_own_containers(row, lambda tensor: tensor.to("cpu", copy=True)) for row in rows]


def _results(shares: list[_Share]) -> dict[str, Any]:
    if not any(share.batches for share in shares):
        raise ValueError(
            "The loader is empty, so there is nothing to evaluate. A generator can be read only "
            "once, and drop_last=True leaves nothing of a set that is smaller than a batch."
        )
    sums: Sums = {}
    for share in shares:
        add_to(sums, share.sums)
    if not sums[LOSS].weight:
        del sums[LOSS]
    found: dict[str, Any] = results(sums)
    for name in (name for name, each in sums.items() if each.kind == "cat"):
        parts = [part for share in shares for part in share.rows.get(name, ())]
        forms = {part.shape[1:] if isinstance(part, Tensor) else list for part in parts}
        if len(forms) > 1:
            raise ValueError(
                f'The rows of the "cat" metric {name!r} differ in shape between batches, so they '
                "cannot be joined. Pad them alike, or always give them as a list: list(rows)."
            )
        found[name] = [*itertools.chain(*parts)] if list in forms else torch.cat(parts)
    return found
