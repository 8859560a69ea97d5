"""The names and reprs that users' programs see."""

import accumctx
from accumctx import accumulate, wrap
from tests.support.oracle import make_batches, make_model, sgd, train_on


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_public_names():
    assert public(accumctx) == set(accumctx.__all__)
    assert " ".join(accumctx.__all__) == (
        "AccumulationError AccumulationLoader AccumulationWarning CheckReport GradientState "
        "Meter MicroBatch WindowSampler accumulate check evaluate wrap"
    )
    loader = wrap([1])
    for thing, names in [
        (loader.state, "end_of_dataloader epoch global_step micro_step sync_gradients"),
        (accumctx.WindowSampler(1, 1), "set_epoch"),
        (
            loader,
            "batch_sampler batch_size dataset gate load_state_dict loader sampler set_epoch state "
            "state_dict total_steps",
        ),
        (
            accumulate(make_model(), loader),
            "all_gather backward backward_in_chunks chunk_size every forward_in_chunks grad_norm "
            "is_filler step sync_gradients totals unscale updated window_loss window_metrics "
            "window_weight",
        ),
    ]:
        assert " ".join(sorted(public(thing))) == names


def test_reprs():
    model, loader = make_model(), wrap(make_batches(2), 2)
    for batch in loader:
        micro = train_on(model, loader, batch, sgd(model))
    assert repr(micro) == (
        "MicroBatch(micro_step=1, sync_gradients=True, window_weight=4, updated=True)"
    )
    assert repr(loader) == (
        "AccumulationLoader(list, steps=2, tail='step', "
        "state=GradientState(global_step=1, micro_step=1, sync_gradients=True, epoch=1))"
    )
