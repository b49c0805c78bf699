"""Sets of calls, kept as the edges of ranges."""

from hypothesis import given, settings
from hypothesis import strategies as st

from slurmfun._format.ranges import Ranges

small_sets = st.sets(st.integers(0, 30))


@given(small_sets, small_sets, st.integers(0, 31), st.integers(0, 31))
@settings(derandomize=True)
def test_ranges_behave_as_sets(left, right, start, stop):
    a, b = Ranges.of(left), Ranges.of(right)
    assert (list(a - b), list(a & b), len(a)) == (sorted(left - right), sorted(left & right), len(left))
    assert list(a.within(start, stop)) == [index for index in sorted(left) if start <= index < stop]
    assert list(a.first(start)) == sorted(left)[:start]
    a |= b
    assert a.edges == Ranges.of(sorted(left | right)).edges
