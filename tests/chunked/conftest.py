"""Stores of every kind, with blocks so small that a tiny tensor has many."""

import itertools

import numpy as np
import pytest

from nmode.operands.chunked import storage
from tests.chunked.stores import KINDS, stored
from tests.reference import low_rank


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_ENTRIES", 1500)
    monkeypatch.setattr(storage, "VIEWED_ENTRIES", 3000)


@pytest.fixture
def store_as(tmp_path, small_blocks):
    paths = (tmp_path / str(number) for number in itertools.count())
    return lambda kind, x, chunks=(9, 7, 11): stored(kind, np.asarray(x), next(paths), chunks)


@pytest.fixture(params=KINDS)
def store(request, store_as):
    return lambda x, **options: store_as(request.param, x, **options)


@pytest.fixture
def x(rng):
    return low_rank(rng, (22, 18, 16), 3, noise=0.05)
