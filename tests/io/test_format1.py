"""What users have saved must open in every later release. Never rewrite the files in format1/."""

import json
from pathlib import Path

import numpy as np
import pytest

import nmode
from tests.io.models import assert_same, models, pandas_model

FOLDER = Path(__file__).parent / "format1"


@pytest.mark.parametrize("name", models())
def test_files_of_format_1_load(name):
    assert_same(nmode.load(FOLDER / f"{name}.npz"), models()[name])


def test_a_file_with_labels_of_pandas_loads():
    pytest.importorskip("pandas")
    assert_same(nmode.load(FOLDER / "pandas.npz"), pandas_model())


def header(path):
    with np.load(path) as archive:
        return json.loads(archive["nmode"].item())


@pytest.mark.parametrize("name", models())
def test_what_is_written_changes_only_with_the_number_of_the_format(tmp_path, name):
    nmode.save(tmp_path / "x", models()[name])
    written = header(tmp_path / "x")
    assert written["format"] > 1 or written == header(FOLDER / f"{name}.npz")
