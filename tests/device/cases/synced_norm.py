"""SyncBatchNorm, through which one rank's loss reaches the other's layers."""

import contextlib
import warnings

from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.support.devices import WITH_CPU, is_cuda, on_ranks, to_device
from tests.support.launch import over
from tests.support.oracle import TOKENS, make_model, token_loss
from tests.support.ranks import mine
from tests.support.stand_in.synced_norm import kernels
from tests.support.uneven_chunks import assert_matches, hands_of, per_token, run, whole_batches

HANDS = hands_of([5, 2, 4, 3], [2, 6, 3, 3])


@on_ranks(WITH_CPU)
@over(1, 2)
def case_each_place_in_the_window_is_one_batch(steps):
    if steps > 1:
        warnings.filterwarnings("ignore", "BatchNorm in training mode")
    first, tanh, last = make_model()
    start = nn.Sequential(first, nn.BatchNorm1d(TOKENS).double(), tanh, last)
    model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(to_device(start)))

    def block(micro, model, batch):
        micro.backward(token_loss(model, batch))

    with contextlib.nullcontext() if is_cuda() else kernels():
        log = run(model, block, to_device(mine(HANDS)), steps)
    assert_matches(model, log, whole_batches(start, per_token, HANDS, steps, samples_meet=True))
