import random

from qlstm.sessions.limits import Shares


def test_a_single_owner_gets_everything():
    assert Shares(100, ["a"]).room("a") == Shares(100, []).room("") == 100


def test_a_greedy_owner_leaves_the_reserves_of_the_others():
    shares = Shares(120, "abc")
    assert shares.room("a") == shares.most("a") == 80
    shares.add("a", 80)
    assert [shares.room(owner) for owner in "abcz"] == [0, 20, 20, 0]


def test_an_owner_past_its_share_does_not_keep_the_rest_from_the_others():
    shares = Shares(120, "abc")
    shares.reset({"a": 110})
    assert [shares.room(owner) for owner in "abc"] == [0, 10, 10]


def test_whatever_the_others_do_each_owner_can_reach_its_reserve():
    rng, shares = random.Random(1), Shares(1000, "abcd")
    for _ in range(2000):
        owner = rng.choice("abcdz")
        shares.add(owner, rng.choice([shares.room(owner), -rng.randint(0, shares.used_by(owner))]))
        assert shares.used <= 1000
        assert all(shares.used_by(each) + shares.room(each) >= 125 for each in "abcd")
