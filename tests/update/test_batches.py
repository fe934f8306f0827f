from hypothesis import given
from hypothesis import strategies as st

from drgrpo.update.batches import fill, fill_evenly


@given(st.data(), st.integers(1, 5), st.integers(1, 5), st.integers(1, 60))
def test_micro_batches_are_full_but_within_the_budget(data, groups, size, budget):
    def some_lengths(count):
        return data.draw(st.lists(st.integers(1, 20), min_size=count, max_size=count))

    def cost(rows):
        return sum(lengths[row] for row in rows) + sum(
            prompts[g] for g in {r // size for r in rows}
        )

    prompts, lengths = some_lengths(groups), some_lengths(groups * size)
    batches = list(fill(range(groups * size), lengths, prompts, budget))
    assert [row for batch in batches for row in batch] == list(range(groups * size))
    assert all(cost(batch) <= budget or len(batch) == 1 for batch in batches)
    assert all(cost([*batch, batch[-1] + 1]) > budget for batch in batches[:-1])

    even = fill_evenly(range(groups * size), lengths, prompts, budget)
    assert [row for batch in even for row in batch] == list(range(groups * size))
    assert len(even) == len(batches)
    assert max(map(cost, even)) <= max(map(cost, batches))


def test_the_last_micro_batch_is_no_remnant():
    batches = fill_evenly(range(12), [10] * 12, [5], budget=115)
    assert [len(batch) for batch in batches] == [6, 6]
