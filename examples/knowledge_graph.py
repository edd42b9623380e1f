"""Find the groups in a knowledge graph, and print them by name.

It clusters the relations, and prints each cluster's subjects and objects. Then it prints a Boolean
Tucker model: groups of subjects, objects and relations, and which of them go together.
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


def listed(model, mode: int, column: int, most: int = SHOWN) -> tuple[int, str]:
    """The size of a factor's column, and its first members."""
    names = model.mode_labels[mode][model.factors[mode][:, column]]
    return len(names), ", ".join([*names[:most], *["..."] * (len(names) > most)])


def print_clusters(model: nmode.BooleanClustering) -> None:
    info = model.info
    print(f"{info.ones:,} facts in {model.rank} clusters, with {info.mismatches:,} mismatches")
    for cluster in np.unique(model.labels):
        print(f"\ncluster {cluster}")
        for mode in (2, 0, 1):
            size, shown = listed(model, mode, cluster)
            print(f"  {model.mode_names[mode]}s ({size}): {shown or 'none in common'}")


def print_groups(model: nmode.BooleanTucker) -> None:
    print(f"\nTucker model of ranks {model.ranks}, with {model.info.mismatches:,} mismatches")
    for mode, letter in enumerate("SOR"):
        print(f"\ngroups of {model.mode_names[mode]}s")
        for group in np.flatnonzero(model.factors[mode].any(axis=0)):
            size, shown = listed(model, mode, group)
            print(f"  {letter}{group} ({size}): {shown}")
    print("\nrelations between groups")
    for r, s, o in np.argwhere(model.core.transpose(2, 0, 1)):
        subjects, objects, relations = (listed(model, n, g, 2)[1] for n, g in enumerate((s, o, r)))
        print(f"  S{s} [{subjects}]  R{r} [{relations}]  O{o} [{objects}]")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("-k", type=int, default=None, help="clusters; by default chosen by MDL")
    parser.add_argument("--ranks", type=int, default=10, help="the groups in each mode")
    options = parser.parse_args(arguments)
    graph, k = read_graph(options.path), "mdl" if options.k is None else options.k
    print_clusters(nmode.saboteur(graph, k, mode="relation"))
    print_groups(nmode.boolean_tucker(graph, options.ranks, mode="relation"))


if __name__ == "__main__":
    main()
