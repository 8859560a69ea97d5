"""The cases in tests/distributed/cases, each on real processes."""

import pytest
import torch

from accumctx._distributed.ranks import collective_device
from tests.distributed.cases import (
    chunks,
    ddp,
    ddp_faults,
    evaluating,
    four,
    once,
    replicas,
    resume,
    sharded,
    totals,
)
from tests.support.launch import assert_passes, cases_of

needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 does not run on its CPU")


@pytest.mark.parametrize("case", cases_of(ddp))
def test_ddp(case):
    assert_passes(ddp, case, 2)


@pytest.mark.parametrize("case", cases_of(ddp_faults))
def test_ddp_faults(case):
    assert_passes(ddp_faults, case, 2)


@pytest.mark.parametrize("case", cases_of(once))
def test_each_sample_once(case):
    assert_passes(once, case, 2)


@pytest.mark.parametrize("case", cases_of(replicas))
def test_replicas(case):
    assert_passes(replicas, case, 2)


@pytest.mark.parametrize("case", cases_of(resume))
def test_resume(case):
    assert_passes(resume, case, 2)


@needs_fsdp
@pytest.mark.parametrize("case", cases_of(sharded))
def test_sharded(case):
    assert_passes(sharded, case, 2)


def some_need_fsdp(module):
    cases = cases_of(module)
    return [pytest.param(c, marks=[needs_fsdp] * ("sdp" in c or "tensor" in c)) for c in cases]


@pytest.mark.parametrize("case", some_need_fsdp(chunks))
def test_chunks(case):
    assert_passes(chunks, case, 2)


@pytest.mark.parametrize("case", some_need_fsdp(totals))
def test_totals(case):
    assert_passes(totals, case, 2)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("case", some_need_fsdp(evaluating))
def test_evaluating(case, ranks):
    assert_passes(evaluating, case, ranks)


@pytest.mark.parametrize("case", some_need_fsdp(four))
def test_four_ranks(case):
    assert_passes(four, case, 4)


@pytest.mark.parametrize(
    ("types", "model", "wanted"),
    [
        (["cpu", "cuda"], "cuda:1", "cpu"),
        (["cuda"], "cuda:1", "cuda:1"),
        (["cuda"], "cpu", "cuda"),
        (["cuda"], None, "cuda"),
    ],
)
def test_collectives_use_the_device_that_the_backend_needs(types, model, wanted):
    assert collective_device(types, model and torch.device(model)) == torch.device(wanted)
