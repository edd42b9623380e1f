"""Feeds damaged files to the readers: each must give a tensor or a ValueError that names the file.

Usage: python -m tests.io.fuzz [SECONDS] [SEED]
"""

import gzip
import io
import random
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path
from unittest import mock

import nmode
from nmode.io import parsers, text
from tests.io.models import models
from tests.io.test_read import CLEAN, dense

PIECES = [
    *(bytes([c]) for c in b' \t\r\n\0\x0b\x1c\xff,;"#%/.-+e01[]{}()'),
    *b"nan inf 1e999 -1 00 null true matrix sptensor ktensor \xef\xbb\xbf \xc2\xb2".split(),
    *(str(n).encode() for n in (64, 10**5, 10**11, 2**63 - 1, 2**63, -(2**63), 10**400)),
]


def mutated(rng, data):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        stop = start + rng.choice([0, 0, 1, 1, 1, 2, 8, rng.randrange(len(data) + 1)])
        piece = rng.choice([b"", rng.choice(PIECES), rng.choice(PIECES), rng.randbytes(1)])
        data = data[:start] + rng.choice([piece, piece, 2 * data[start:stop]]) + data[stop:]
    return data


def with_mutated_member(rng, data):
    """An archive whose checksums are right, so that the damage gets past them."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        victim = rng.choice(old.namelist())
        for name in old.namelist():
            new.writestr(name, mutated(rng, old.read(name)) if name == victim else old.read(name))
    return out.getvalue()


def outcome(reader, path):
    """What a reader makes of a file, in a form that can be compared."""
    try:
        x = reader(path)
    except ValueError as error:
        if str(path) not in str(error):
            raise
        return "error", str(error)
    if isinstance(x, nmode.SparseTensor):
        return "tensor", x.shape, x.coords.tolist(), repr(x.values.tolist())
    return "tensor", x.shape, repr(dense(x).tolist()) if 0 not in x.shape else None


def trial(rng, folder, archives):
    lines, archive = rng.choice(list(CLEAN.values()))[0].encode(), rng.choice(archives)
    name, reader, damage = rng.choice(
        [
            *[("x.tns", nmode.read_tensor, lambda: mutated(rng, lines))] * 4,
            ("x.gz", nmode.read_tensor, lambda: mutated(rng, gzip.compress(lines, mtime=0))),
            ("x.npz", nmode.load, lambda: mutated(rng, archive)),
            ("x.npz", nmode.load, lambda: with_mutated_member(rng, archive)),
        ]
    )
    path = folder / name
    path.write_bytes(damage())
    try:
        result = outcome(reader, path)
        if name == "x.tns":
            with mock.patch.object(parsers, "_POLARS_FROM", 0):
                assert outcome(reader, path) == result, "the two parsers disagree"
            with mock.patch.object(text, "block_size", return_value=rng.randrange(1, 20)):
                assert outcome(reader, path) == result, "the size of blocks matters"
    except BaseException as error:
        error.add_note(f"{name} held {path.read_bytes()!r:.600}")
        raise
    return f"{name}: {result[0]}"


def fuzz(folder, seed):
    """Yield the outcomes of trials without end."""
    rng, archives = random.Random(seed), []
    for model in models().values():
        nmode.save(folder / "x.npz", model)
        archives.append((folder / "x.npz").read_bytes())
    while True:
        yield trial(rng, folder, archives)


def main(seconds=120, seed=0):
    warnings.simplefilter("ignore")
    counts, end = Counter(), time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        trials = fuzz(Path(folder), seed)
        while time.monotonic() < end:
            counts[next(trials)] += 1
    print(*(f"{kind} {count}" for kind, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
