import pytest

from examples import link_prediction, uber


def test_uber_has_a_pattern_of_weekend_nights(data_dir):
    model = uber.main([str(data_dir / "sparse/uber_5way.tns.gz"), "--rank", "3"])
    _, hours, days, *_ = model.factors
    night = hours[:3].sum(axis=0).argmax()
    assert uber.WEEKDAYS[days[:, night].argmax()] in ("Sat", "Sun")


@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
def test_log_odds_rank_links_better_than_least_squares(data_dir):
    scores = link_prediction.main([str(data_dir / "binary/umls.tsv"), "--rank", "6"])
    assert scores["Bernoulli"] > scores["least squares"]
