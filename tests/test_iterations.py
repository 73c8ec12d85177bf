"""Where iterations end, for sequences of turns. A letter is a tensor."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zeroband_ext.dropin.iterations import Iterations


def ends(optimizers, turns, same_gradients=False):
    """For each turn, `<` if an iteration ends before it and `>` if one ends after it."""
    ids = {key: frozenset(map(ord, tensors)) for key, tensors in optimizers.items()}
    iterations, seen, marks = Iterations(ids), set(), []
    for key, shown in turns:
        tensors = frozenset(map(ord, shown))
        if (key, shown) not in seen:
            iterations.meet(key, tensors, {*ids, key}, is_new=key not in ids)
            seen.add((key, shown))
        before = iterations.ends_before(key, tensors)
        marks.append(
            "<" * before + shown + ">" * iterations.ends_after(key, tensors, same_gradients)
        )
    return " ".join(marks)


@given(
    st.permutations("abcdef"),
    st.lists(st.integers(0, 2), min_size=6, max_size=6),
    st.integers(1, 4),
)
def test_any_division_among_optimizers_and_groups_ends_once_an_iteration(order, owners, count):
    turns = list(zip(owners, order, strict=True))
    optimizers = {key: [t for owner, t in turns if owner == key] for key in owners}
    assert ends(optimizers, turns * count) == " ".join([" ".join(order) + ">"] * count)


@pytest.mark.parametrize(
    ("optimizers", "keys", "expected"),
    [
        ({0: "a", 1: "b"}, [0, 0, 1, 0, 0], "a <a> b a> a>"),
        ({0: "a", 1: "b"}, [0, 1, 0, 0, 1, 0, 1, 0, 1], "a b> a <a> b a> b a b>"),
        ({0: "a", 1: "b"}, [0, 0, 1, 1, 1], "a <a> b <b> b>"),
    ],
    ids=["a rare optimizer", "one that skips a turn is awaited again", "another takes over"],
)
def test_optimizers_that_come_and_go(optimizers, keys, expected):
    assert ends(optimizers, [(key, optimizers[key]) for key in keys]) == expected


def test_a_new_optimizer_replaces_the_one_that_it_covers():
    assert ends({0: "a"}, [(0, "a"), (1, "ab"), (2, "ab")]) == "a> ab> ab>"


def test_two_optimizers_of_the_same_tensors_and_gradients_are_one_iteration():
    assert ends({0: "a", 1: "a"}, [(0, "a"), (1, "a")] * 4, True).endswith("a a> a a>")
