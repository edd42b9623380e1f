import math
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import nmode
from nmode.boolean import centroids, refinement
from nmode.boolean.description_length import shortest, subset_bits
from tests.boolean.definitions import checked, cost, dense, planted, published, sparse


@pytest.mark.parametrize(("mode", "weight"), [(0, 1.0), (1, 2.0), (-1, 0.5)])
def test_without_refinement_it_is_the_published_algorithm(on, storage, rng, mode, weight):
    x, _ = planted(rng, (9, 8, 10), 4, 0.6, noise=0.1)
    model = nmode.saboteur(on(x), 3, mode=mode, samples=4, refine=False, weight=weight, seed=5)
    expected = published(np.moveaxis(x, mode, 0), 3, 4, 5, weight)
    np.testing.assert_array_equal(np.moveaxis(checked(on, model, x), mode, 0), expected)


@given(
    shape=st.lists(st.integers(1, 6), min_size=2, max_size=4),
    density=st.sampled_from([0.05, 0.3, 0.6, 0.95]),
    weight=st.sampled_from([0.1, 1.0, 2.5]),
    seed=st.integers(0, 1000),
)
def test_invariants(on_native, shape, density, weight, seed):
    on, rng = on_native, np.random.default_rng(seed)
    x, mode = rng.random(shape) < density, rng.integers(len(shape))
    k = rng.integers(shape[mode]) + 1
    options = {"mode": mode, "weight": weight, "seed": seed, "samples": 3}
    sampled = checked(on, nmode.saboteur(on(x), k, refine=False, **options), x)
    model = nmode.saboteur(sparse(on, x), k, **options)
    refined = checked(on, model, x)
    overlapping = checked(on, nmode.boolean_cp(on(x), k, **options), x)
    costs = [cost(x, fit, weight) for fit in (overlapping, refined, sampled, np.zeros_like(x))]
    assert costs[0] - 1e-9 <= costs[1] <= min(costs[2:]) + 1e-9
    assert list(dict.fromkeys(on.numpy(model.labels))) == list(
        range(len(set(on.numpy(model.labels))))
    )
    assert (model.rank, model.mode) == (k, mode)
    np.testing.assert_array_equal(on.numpy(model.predict(x.tolist())), on.numpy(model.labels))


@pytest.mark.parametrize("shape", [(60, 50, 24), (80, 40), (12, 13, 14, 12), (30, 30, 400)])
def test_recovers_a_planted_model_and_its_number_of_clusters(on_native, rng, shape):
    x, clean = planted(rng, shape, 5, noise=0.02)
    model = nmode.saboteur(on_native(x), "mdl")
    assert model.rank == 5
    np.testing.assert_array_equal(checked(on_native, model, x), clean)
    assert model.info == nmode.saboteur(x, 5).info


def test_finds_a_small_cluster_that_is_neither_drawn_nor_full(rng):
    x = np.zeros((20, 20, 3000), bool)
    x[:10, :10, :], x[:, :, 1234] = True, False
    x[15:, 15:, 1234] = True
    assert nmode.saboteur(x, 2, refine=False).info.mismatches > 0
    assert nmode.saboteur(x, 2).info.mismatches == 0


def with_empty_slices(rng):
    x, _ = planted(rng, (9, 8, 30), 4, 0.6, noise=0.1)
    return x & (rng.random(30) < 0.5)


@pytest.mark.parametrize("k", [1, 3, 25])
def test_one_empty_slice_stands_for_all(on_native, storage, rng, k):
    on = on_native
    x = with_empty_slices(rng)
    sampled = nmode.saboteur(sparse(on, x), k, samples=3, refine=False, weight=2)
    expected = published(np.moveaxis(x, 2, 0), k, 3, 0, 2)
    np.testing.assert_array_equal(np.moveaxis(checked(on, sampled, x), 2, 0), expected)


@pytest.mark.parametrize(
    "fit",
    [partial(nmode.saboteur, k=k) for k in (1, 3, "mdl")] + [partial(nmode.boolean_cp, rank=3)],
)
def test_merged_empty_slices_count_as_the_dense_ones(rng, fit):
    x = with_empty_slices(rng)
    assert fit(scipy.sparse.coo_array(x), weight=2).info == fit(x, weight=2).info


def test_an_empty_slice_takes_a_few_bytes(rng):
    x, clean = planted(rng, (20, 20, 40), 4, noise=0.01)
    i, j, s = np.nonzero(x)
    spread = nmode.SparseTensor([i, j, 25_000 * s + 7], np.ones(len(s), bool), (20, 20, 10**6))
    nmode.saboteur(x, 5)
    tracemalloc.start()
    model = nmode.saboteur(spread, 5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(model[:, :, 7::25_000], clean)
    assert model.info.mismatches == (x != clean).sum()
    assert peak < 60 * 10**6


def test_only_unclear_clusters_get_further_starts(rng, monkeypatch):
    calls, restarted = [], refinement._restarted
    monkeypatch.setattr(refinement, "_restarted", lambda *a: calls.append(a) or restarted(*a))
    x, clean = planted(rng, (40, 30, 50), 5, noise=0.05)
    np.testing.assert_array_equal(nmode.saboteur(x, 5).to_dense(), clean)
    assert not calls
    for data, k in [(x, 4), (x, 6), (rng.random(x.shape) < 0.5, 5)]:
        nmode.saboteur(data, k)
    nmode.saboteur(x, 5, weight=100)
    assert len(calls) == 4


def test_refined_factors_are_each_the_best_for_the_others(rng):
    x, _ = planted(rng, (7, 6, 9), 5, noise=0.2)
    factors = [factor.copy() for factor in nmode.saboteur(x, 3, weight=2).factors]
    least = cost(x, dense(factors), 2)
    for factor in factors[:2]:
        for index in np.ndindex(factor.shape):
            factor[index] ^= True
            assert cost(x, dense(factors), 2) >= least
            factor[index] ^= True


def test_mdl_finds_one_cluster_in_noise(rng):
    assert nmode.saboteur(rng.random((30, 30, 12)) < 0.1, "mdl").rank == 1


@pytest.mark.parametrize(("size", "chosen"), [(0, 0), (9, 9), (50, 20), (10**7, 3), (10**30, 500)])
def test_subset_bits(size, chosen):
    assert subset_bits(size, chosen) == pytest.approx(
        math.log2((size + 1) * math.comb(size, chosen))
    )


def test_the_search_for_k_finds_the_bottom_of_any_valley():
    for most in (1, 2, 7, 100):
        for bottom in range(1, most + 1):
            assert shortest(lambda k, bottom=bottom: abs(k - bottom), most) == bottom


def test_weight_sets_the_density_that_is_worth_covering(on):
    x = np.ones((1, 2, 5), bool)
    x[0, 1, 2:] = False  # the second column is 40% ones
    assert nmode.saboteur(on(x), 1, weight=1.4).info.missed == 2
    assert nmode.saboteur(on(x), 1, weight=1.6).info.missed == 0


@pytest.mark.parametrize("pool_bytes", [1, 5000])
def test_a_pool_too_small_for_all_draws_gives_the_same_sample(rng, monkeypatch, pool_bytes):
    x, _ = planted(rng, (9, 8, 30), 6, noise=0.1)
    expected = nmode.saboteur(x, 4, refine=False).info
    monkeypatch.setattr(centroids, "_POOL_BYTES", pool_bytes)
    assert nmode.saboteur(x, 4, refine=False).info == expected
    assert nmode.saboteur(x, 4).info.mismatches <= expected.mismatches


def test_predict_takes_the_nearest_centroid(on, storage, rng):
    x, _ = planted(rng, (8, 9, 10), 3, noise=0.05)
    model = nmode.saboteur(np.moveaxis(x, 2, 1), 3, mode=1, weight=2)
    new = rng.random((8, 12, 9)) < 0.3
    new[0], new[:, 4] = False, False
    blocks = np.einsum("ic,jc->cij", model.factors[0], model.factors[2])
    expected = [np.argmin([cost(new[:, n], b, 2) for b in blocks]) for n in range(12)]
    for form in (on(new), sparse(on, new)):
        assert on.numpy(model.predict(form)).tolist() == expected
    with pytest.raises(ValueError, match=r"x_new must have shape \(8, n, 9\)"):
        model.predict(on(new[1:]))


def test_names_and_labels_follow(rng):
    xarray = pytest.importorskip("xarray")
    x, _ = planted(rng, (6, 6, 6), 2)
    data = xarray.DataArray(x, dims=["a", "b", "c"], coords={"b": list("uvwxyz")})
    for fit in (nmode.boolean_cp, nmode.saboteur):
        model = fit(data, 2, mode="c")
        assert model.mode_names == ("a", "b", "c")
        assert model.mode_labels[1].tolist() == list("uvwxyz")
    shuffled = data.transpose("c", "b", "a").isel(b=slice(None, None, -1))
    np.testing.assert_array_equal(model.predict(shuffled), model.labels)


def test_a_shape_past_int64_costs_only_its_ones(on_native):
    block = np.indices((3, 2, 2, 2, 2)).reshape(5, -1) * np.array([[9999], [777], [55], [1], [2]])
    coords = np.hstack([block, [[5], [5], [5], [5], [1]]])
    shape = (10**5, 10**5, 10**5, 10**5, 3)
    x = nmode.SparseTensor(on_native(coords), on_native(np.ones(49)), shape)
    for model in (nmode.saboteur(x, 2), nmode.boolean_cp(x, 2)):
        assert model.shape == shape
        assert on_native.numpy(model.entries(coords)).all()
        assert (model.count_ones(), model.info.mismatches) == (49, 0)


@pytest.mark.parametrize(("name", "most"), [("nations.tsv", 1188), ("umls.tsv", 3663)])
def test_knowledge_graphs(on_native, data_dir, name, most):
    from examples.knowledge_graph import read_graph

    x = read_graph(data_dir / "binary" / name).to_dense()
    model = nmode.saboteur(on_native(x), 10)
    checked(on_native, model, x)
    assert model.info.mismatches <= most
