import itertools

import numpy as np
import pytest

import nmode
from nmode.boolean import covering, tucker_counts, tucker_relaxation, tucker_search
from tests.boolean.definitions import checked, cost, sparse, tucker
from tests.targets import find_target


def planted(rng, shape, ranks, noise=0.02):
    """A noisy tensor and the same without noise. Each group is in a block."""
    core = rng.random(ranks) < 0.15
    core[tuple(np.arange(max(ranks)) % rank for rank in ranks)] = True
    clean = tucker(core, [rng.random(size) < 0.35 for size in zip(shape, ranks, strict=True)])
    return clean ^ (rng.random(shape) < noise), clean


@pytest.fixture(autouse=True)
def _less_patience(monkeypatch):
    monkeypatch.setattr(tucker_search, "_MOST_PATIENCE", min(tucker_search._MOST_PATIENCE, 4))
    monkeypatch.setattr(tucker_search, "_RELAXED_PATIENCE", 1)


def all_binary(*shape):
    return np.array(list(itertools.product([0, 1], repeat=np.prod(shape)))).reshape(-1, *shape)


def test_every_backend_gives_one_model_and_counts_it(on, short_search, rng):
    x, mask = rng.random((4, 2, 3)) < 0.5, rng.random((4, 2, 3)) > 0.2
    options = {"weight": 1.5, "samples": 1, "mode": 1}
    model = nmode.boolean_tucker(on(x), (2, 1, 3), mask=on(mask), **options)
    assert model.ranks == (2, 1, 3)
    other = nmode.boolean_tucker(x ^ ~mask, (2, 1, 3), mask=mask, **options)
    np.testing.assert_array_equal(checked(on, model, x, mask), other.to_dense())


@pytest.mark.parametrize("hidden", [0, 0.3])
def test_storages_give_one_model(short_search, storage, rng, hidden):
    x, mask = planted(rng, (9, 8, 7), (2, 2, 2), 0.1)[0], rng.random((9, 8, 7)) >= hidden
    x[..., :3], x[0], mask[..., :2], mask[0] = False, False, True, True
    holed = np.where(mask, x, np.nan)
    stored = nmode.SparseTensor(np.argwhere(holed).T, holed[holed != 0], x.shape)
    fitted = checked(find_target("numpy"), nmode.boolean_tucker(stored, 2), x, mask)
    np.testing.assert_array_equal(fitted, nmode.boolean_tucker(holed, 2).to_dense())


@pytest.mark.parametrize(
    ("shape", "ranks", "hidden"),
    [((30, 25, 20), (4, 3, 3), 0), ((30, 25, 20), (3, 3, 2), 0.6), ((12, 11, 12, 10), (2,) * 4, 0)],
)
def test_recovers_a_planted_model(rng, shape, ranks, hidden):
    x, clean = planted(rng, shape, ranks)
    model = nmode.boolean_tucker(x, ranks, mask=rng.random(shape) >= hidden)
    np.testing.assert_array_equal(model.to_dense(), clean)


def test_recovers_groups_that_are_never_seen_alone(monkeypatch, short_search):
    monkeypatch.setattr(tucker_search, "_RELAXED_PATIENCE", 2)
    monkeypatch.setattr(tucker_search, "_RELAXED_CELLS", 45**3)
    rng = np.random.default_rng(0)
    clean = tucker(rng.random((5, 5, 5)) < 0.5, [rng.random((n, 5)) < 0.3 for n in (40, 40, 90)])
    flips = rng.random(clean.shape) < 0.03
    assert nmode.boolean_tucker(clean ^ flips, 5).info.mismatches <= flips.sum()


@pytest.mark.parametrize("hidden", [0, 0.2, 0.8])
def test_the_relaxation_sees_the_data(on, monkeypatch, short_search, rng, hidden):
    x, mask = rng.random((4, 5, 3)) < 0.6, rng.random((4, 5, 3)) >= hidden
    x[0], mask[0], seen = False, True, []
    monkeypatch.setattr(tucker_search, "_FEW_CELLS", 1)
    monkeypatch.setattr(tucker_search, "_MOST_PATIENCE", 0)

    def spy(signs, ranks, *_):
        seen.append(signs)
        return [np.ones(ranks, bool), *(np.ones((1, n), bool) for n in signs.shape)]

    monkeypatch.setattr(tucker_search, "relaxed", spy)
    nmode.boolean_tucker(on(x), 1, mask=on(mask), mode=0)
    expected = ((2 * x - 1) * mask)[np.ix_(*map(np.unique, (x & mask).nonzero()))]
    for others in itertools.combinations(range(3), 2):  # the indices come in any order
        for value in (-1, 0, 1):
            assert sorted((seen[0] == value).sum(others)) == sorted((expected == value).sum(others))


@pytest.mark.parametrize("shape", [(4, 3), (3, 4, 2, 3)])
def test_the_relaxation_descends_its_likelihood(rng, shape):
    signs, ranks = rng.integers(-1, 2, shape), rng.integers(1, 4, len(shape))
    parts = [rng.random(size) / 2 for size in (ranks, *zip(ranks, shape, strict=True))]

    def loss(core, *factors):
        depth = 5 * nmode.TuckerTensor(core, [factor.T for factor in factors]).to_dense()
        one = 0.95 - 0.9 * np.exp(-depth)
        of_zeros, of_ones = 0.1 * depth - np.log(1 - one), -3 * np.log(one)
        return (of_zeros[signs < 0].sum() + of_ones[signs > 0].sum()) / 2

    slopes = tucker_relaxation.gradients(signs, parts[0], parts[1:], 3, 0.1)
    moves = [1e-7 * rng.standard_normal(part.shape) for part in parts]
    change = loss(*map(np.add, parts, moves)) - loss(*map(np.subtract, parts, moves))
    assert change == pytest.approx(2 * sum(map(np.vdot, slopes, moves)), rel=1e-5)


def test_mdl_finds_the_planted_ranks_and_nothing_in_noise(rng):
    x, clean = planted(rng, (30, 25, 20), (4, 3, 3))
    model = nmode.boolean_tucker(x, "mdl")
    assert model.ranks == (4, 3, 3)
    np.testing.assert_array_equal(model.to_dense(), clean)
    assert nmode.boolean_tucker(rng.random((9, 9, 9)) < 0.1, "mdl").ranks == (1, 1, 1)


def test_tiny_tensors_get_the_best_of_all_models(rng):
    parts = [all_binary(*shape).astype("f") for shape in [(2, 2, 1), (3, 2), (3, 2), (2, 1)]]
    models = np.einsum("gpqr,aip,bjq,ckr->gabcijk", *parts, optimize=True).reshape(-1, 18) > 0
    models = models[np.unique(models @ 2 ** np.arange(18), return_index=True)[1]]
    for hidden in (0, 0.3, 0.6):
        x, mask = rng.random((3, 3, 2)) < 0.5, rng.random((3, 3, 2)) >= hidden
        least = ((models != x.ravel()) & mask.ravel()).sum(axis=1).min()
        assert nmode.boolean_tucker(x, (2, 2, 1), mask=mask).info.mismatches == least


@pytest.mark.parametrize("seed", range(5))
def test_never_worse_than_cp_and_no_single_flip_helps(short_search, seed):
    rng = np.random.default_rng(seed)
    shape, weight = rng.integers(2, 7, 2 + seed % 3), [1, 1, 0.4, 1, 2.5][seed]
    x, mask = rng.random(shape) < 0.45, rng.random(shape) >= 0.7 * (seed > 2)
    options = {"mask": mask, "weight": weight, "seed": seed}
    model = nmode.boolean_tucker(x, 3, **options)
    core, *factors = parts = [part.copy() for part in (model.core, *model.factors)]
    least = cost(x & mask, tucker(core, factors) & mask, weight)
    assert least <= cost(x & mask, nmode.boolean_cp(x, 3, **options).to_dense() & mask, weight)
    for part in parts:
        for index in np.ndindex(part.shape):
            part[index] ^= True
            assert cost(x & mask, tucker(core, factors) & mask, weight) >= least - 1e-9
            part[index] ^= True


@pytest.mark.parametrize("ranks", [1, (3, 1, 5), "mdl"])
@pytest.mark.parametrize("x", [np.zeros((2, 3, 4), bool), np.ones((2, 3, 1), bool)])
def test_exact_cases(on_native, short_search, x, ranks):
    for form in (on_native(x), sparse(on_native, x)):
        model = nmode.boolean_tucker(form, ranks)
        np.testing.assert_array_equal(checked(on_native, model, x), x)
        assert model.count_ones() == x.sum()


def test_a_huge_sparse_tensor_is_never_built():
    facts = [(s, o, r) for s in (7, 9) for o, r in [(1, 0), (2, 0), (99_999, 1)]] + [(5, 99_999, 0)]
    x = nmode.SparseTensor(np.transpose(facts), [True] * 7, (10**5, 10**5, 2))
    model = nmode.boolean_tucker(x, 2)
    assert (model.info.mismatches, model.count_ones(), nmode.inner(model, x)) == (0, 7, 7)
    assert nmode.inner(nmode.boolean_cp(x, 3), model) == 7


def test_beats_cp_on_knowledge_graphs(data_dir, short_search):
    from examples.knowledge_graph import read_graph

    for name in ("nations", "umls"):
        x = read_graph(data_dir / "binary" / f"{name}.tsv")
        assert nmode.boolean_tucker(x, 10).info.mismatches < nmode.boolean_cp(x, 10).info.mismatches


@pytest.mark.parametrize(
    "ranks", [0, 2.0, True, "auto", None, [2], (2, 2), (2, None, 2), 1000, {2: 1}, {2}]
)
def test_bad_ranks_are_named(ranks):
    with pytest.raises((TypeError, ValueError), match=r"^ranks must"):
        nmode.boolean_tucker(np.ones((2, 2, 2)), ranks)


def test_too_many_overlaps_are_refused(monkeypatch, rng):
    monkeypatch.setattr(tucker_counts, "MAX_TABLE_SIZE", 10)
    with pytest.raises(ValueError, match="use lower ranks"):
        nmode.boolean_tucker(rng.random((6, 6, 6)) < 0.5, 3)


@pytest.mark.parametrize(
    ("core", "factors", "message"),
    [([[1, 1]], [[1], [1]], "column for each slice"), ([[2]], [[1], [1]], "core must hold only")],
)
def test_bad_models_are_named(core, factors, message):
    with pytest.raises(ValueError, match=message):
        nmode.BooleanTucker(core, factors)


@pytest.mark.parametrize("few_cells", [0, 10**6])
def test_each_component_is_refitted_to_the_cells_that_the_others_leave(rng, monkeypatch, few_cells):
    monkeypatch.setattr(covering, "_FEW_CELLS", few_cells)
    heights, widths = rng.integers(1, 4, 20) * 1.0, rng.integers(1, 4, 30) * 1.0
    ones = rng.binomial(np.outer(heights, widths).astype(int), 0.5)
    gains = covering.Gains(*ones.nonzero(), 2.0 * ones[ones > 0], -1.0, heights, widths)
    left, right = rng.random((5, 20)) < 0.3, rng.random((5, 30)) < 0.3
    found, table = covering.refitted(gains, left, right), 2 * ones - np.outer(heights, widths)
    for r in range(5):
        left[r] = False
        left[r] = (table * ~(left.T @ right)) @ right[r] > 0
    np.testing.assert_array_equal(found, left)
