from pipeline.backends.tuning import tuned_ranges
from pipeline.bundle.plan import Tuned
from pipeline.bundle.records import dump, load


def at(batch, length=128, **tactics):
    return Tuned("GPU", {"batch": batch, "length": length}, tactics)


def test_a_range_has_the_tactics_that_won_at_both_of_its_ends():
    (found,) = tuned_ranges([at(4, x="wide", y="tall", z="tall"), at(8, x="wide", y="low"), at(16, z="tall")])
    assert (found.tactics, load(Tuned, dump(found))) == ({"x": "wide"}, found)
    assert [batch for batch in range(20) if found.covers({"batch": batch, "length": 128})] == [4, 5, 6, 7, 8]
    assert not found.covers({"batch": 5, "length": 127})


def test_a_range_spans_every_dim_in_which_its_ends_differ():
    tuned = [at(8, x="wide"), at(8, x="wide"), at(32, 512, x="wide"), at(1, 600, x="wide")]
    assert {(r.covers({"batch": 9, "length": 300}), r.up_to["batch"]) for r in tuned_ranges(tuned)} == {(True, 32)}
