"""Predict held-out facts of a knowledge graph, with the Bernoulli loss and with least squares.

The file has one fact a line: subject, relation and object, separated by tabs. The first lines are
for training and the last for testing, by default as many as in the usual split of UMLS.
"""

import argparse
from pathlib import Path

import numpy as np

import nmode


def read_facts(path: Path) -> tuple[np.ndarray, tuple[int, ...]]:
    """The (subject, object, relation) indices of the facts, in the file's order, and a shape."""
    names = np.loadtxt(path, dtype=str, delimiter="\t", comments=None, encoding="utf-8").T
    entities, pairs = np.unique(names[[0, 2]], return_inverse=True)
    relations, kinds = np.unique(names[1], return_inverse=True)
    return np.vstack([pairs, kinds]), (len(entities), len(entities), len(relations))


def mean_reciprocal_rank(model: nmode.CPTensor, tests: np.ndarray, facts: np.ndarray) -> float:
    """Rank each test's subject and object among all entities that make no other known fact."""
    known = nmode.SparseTensor(facts, np.ones(facts.shape[1]), model.shape)
    ranks = []
    for mode in (0, 1):
        cells = np.repeat(tests[:, :, None], model.shape[mode], axis=2)
        cells[mode] = np.arange(model.shape[mode])
        is_ahead = model.entries(cells) >= model.entries(tests)[:, None]
        ranks.append(1 + np.sum(is_ahead & (known.entries(cells) == 0), axis=1))
    return float(np.mean(1 / np.array(ranks)))


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--rank", type=int, default=40)
    parser.add_argument("--train", type=int, default=5216)
    parser.add_argument("--test", type=int, default=661)
    options = parser.parse_args(arguments)
    facts, shape = read_facts(options.path)
    train, tests = facts[:, : options.train], facts[:, -options.test :]
    x = nmode.SparseTensor(train, np.ones(train.shape[1], dtype=np.float32), shape)
    models = {
        "least squares": nmode.cp_als(x, options.rank),
        "Bernoulli": nmode.gcp(x, options.rank, "bernoulli"),  # its entries are log-odds
    }
    scores = {name: mean_reciprocal_rank(model, tests, facts) for name, model in models.items()}
    for name, score in scores.items():
        print(f"{name}: filtered mean reciprocal rank {score:.3f}")
    return scores


if __name__ == "__main__":
    main()
