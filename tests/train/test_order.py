from drgrpo.train.order import Order


def test_each_pass_deals_every_problem_once_in_a_new_order():
    order = Order(problems=20, seed=0, revisits=0)
    dealt = [problem for _ in range(5) for problem in order.take(8)]
    assert sorted(dealt[:20]) == sorted(dealt[20:]) == list(range(20))
    assert dealt[:20] != dealt[20:]
    assert dealt[:8] != Order(problems=20, seed=1, revisits=0).take(8)


def test_mixed_problems_come_back_in_turn_until_they_tie():
    order = Order(problems=100, seed=0, revisits=2)
    a, b, c, d = first = order.take(4)
    order.note(first, [True, False, True, True])
    second = order.take(4)
    assert second[:2] == [a, c]
    assert b not in second
    order.note(second, [False, True, False, False])
    assert order.take(4)[:2] == [d, c]
    assert order.mixed == []
