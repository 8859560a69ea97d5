import torch
from torch import nn

from accumctx._snapshots import SavedValues


def test_statistics_are_restored_again_and_again_under_a_live_graph():
    norm, x = nn.BatchNorm1d(3), torch.randn(8, 3)
    loss = norm(x).exp().sum()
    before = [buffer.tolist() for buffer in norm.buffers()]
    saved = SavedValues(norm.buffers())
    for _ in range(2):
        norm(x + 1)
        assert [buffer.tolist() for buffer in norm.buffers()] != before
        saved.restore()
        assert [buffer.tolist() for buffer in norm.buffers()] == before
    loss.backward()


def test_tensors_that_are_expanded_resized_or_given_other_memory():
    base = torch.arange(3.0)
    with torch.inference_mode():
        inferred = torch.ones(2)
    resized, replaced, mask = torch.ones(2), nn.Parameter(torch.ones(2)), torch.ones(2).bool()
    tensors = [base.expand(4, 3), resized, replaced, mask, mask, inferred, torch.empty(0, 2)]
    before = [tensor.tolist() for tensor in tensors]
    saved = SavedValues(tensors)
    for _ in range(2):
        base.zero_(), resized.resize_(50).zero_(), mask.zero_()
        replaced.data = torch.zeros(2)
        saved.restore()
        assert [tensor.tolist() for tensor in tensors] == before
    SavedValues([]).restore()
