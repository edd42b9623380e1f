"""Cluster the relations of a knowledge graph, and print each cluster's subjects and objects.

The file, plain or .gz, has one fact a line: subject, relation and object, separated by tabs.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

import nmode

SHOWN = 8


def read_graph(path: Path) -> nmode.SparseTensor:
    """The facts as a subject x object x relation tensor, over one list of entities."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        lines = [line.rstrip("\n").split("\t") for line in file]
    for number, fields in enumerate(lines, 1):
        if len(fields) != 3 and fields != [""]:
            raise ValueError(f"line {number} of {path} must have 3 tab-separated fields: {fields}")
    subjects, relations, objects = zip(*(f for f in lines if len(f) == 3), strict=True)
    entities = sorted({*subjects, *objects})
    labels = [entities, entities, sorted(set(relations))]
    coords = []
    for names, column in zip(labels, (subjects, objects, relations), strict=True):
        index = {name: n for n, name in enumerate(names)}
        coords.append([index[name] for name in column])
    return nmode.SparseTensor(
        coords,
        np.ones(len(subjects), dtype=bool),
        [len(names) for names in labels],
        mode_names=["subject", "object", "relation"],
        mode_labels=labels,
    )


def print_clusters(model: nmode.BooleanClustering) -> None:
    info = model.info
    print(f"{info.ones:,} facts in {model.rank} clusters, with {info.mismatches:,} mismatches")
    for cluster in np.unique(model.labels):
        print(f"\ncluster {cluster}")
        for mode in (2, 0, 1):
            names = model.mode_labels[mode][model.factors[mode][:, cluster]]
            shown = ", ".join([*names[:SHOWN], *["..."] * (len(names) > SHOWN)])
            print(f"  {model.mode_names[mode]}s ({len(names)}): {shown or 'none in common'}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("-k", type=int, default=None, help="clusters; by default chosen by MDL")
    options = parser.parse_args(arguments)
    k = "mdl" if options.k is None else options.k
    print_clusters(nmode.saboteur(read_graph(options.path), k, mode="relation"))


if __name__ == "__main__":
    main()
