"""Streams of samples from tar files, batched by the pipeline or by the loader."""

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

from accumctx import wrap
from tests.support.oracle import assert_same, big_batch, chunked, make_data, train


@pytest.fixture
def samples(tmp_path):
    with wds.ShardWriter(str(tmp_path / "%d.tar"), maxcount=11, verbose=0) as shards:
        for n, (x, y, _) in enumerate(make_data(22)):
            shards.write({"__key__": str(n), "x.npy": x.numpy(), "y.npy": y.numpy()})
    paths = sorted(map(str, tmp_path.glob("*.tar")))
    return wds.WebDataset(paths, shardshuffle=False).decode().to_tuple("x.npy", "y.npy")


LOADERS = {
    "data loader": lambda samples: DataLoader(samples, 4),
    "web loader": lambda samples: wds.WebLoader(samples.batched(4), batch_size=None),
    "workers": lambda samples: wds.WebLoader(samples.batched(4), batch_size=None, num_workers=2),
    "with_epoch": lambda samples: wds.WebLoader(samples, batch_size=4).with_epoch(8),
    "with_length": lambda samples: wds.WebLoader(samples, batch_size=4).with_length(6),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_loaders(samples, kind):
    loader = LOADERS[kind](samples)
    wanted = big_batch(chunked(loader, 4) + chunked(loader, 4))
    assert_same(train(wrap(loader, 4), passes=2), wanted)
