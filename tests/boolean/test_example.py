import gzip

import pytest

from examples import knowledge_graph

FACTS = [
    *((s, r, o) for s in ("cat", "fox") for r in ("eats", "hunts") for o in ("mouse", "sea bird")),
    *((s, "lives in", "wood") for s in ("fox", "mouse", "owl")),
]


@pytest.mark.parametrize(
    ("name", "opener", "end"), [("g.tsv", open, "\n"), ("g.tsv.gz", gzip.open, "\r\n")]
)
def test_prints_each_cluster_by_name(tmp_path, capsys, name, opener, end):
    with opener(tmp_path / name, "wb") as file:
        file.write("".join("\t".join(fact) + end for fact in [*FACTS, FACTS[0], ()]).encode())
    knowledge_graph.main([str(tmp_path / name), "-k", "2", "--ranks", "2"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "11 facts" in printed
    assert "0 mismatches" in printed
    assert (
        "relations (2): eats, hunts subjects (2): cat, fox objects (2): mouse, sea bird" in printed
    )
    assert "relations (1): lives in subjects (3): fox, mouse, owl objects (1): wood" in printed
    assert "groups of relations R0 (2): eats, hunts R1 (1): lives in" in printed
    assert "S1 [cat, fox] R0 [eats, hunts] O0 [mouse, sea bird]" in printed
    assert "S0 [fox, mouse, ...] R1 [lives in] O1 [wood]" in printed


def test_a_line_that_is_no_triple_is_named(tmp_path):
    (tmp_path / "g.tsv").write_text("a\tb\tc\na b c\n")
    with pytest.raises(ValueError, match="line 2"):
        knowledge_graph.read_graph(tmp_path / "g.tsv")
