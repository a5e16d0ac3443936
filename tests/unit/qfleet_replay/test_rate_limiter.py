from hypothesis import given
from hypothesis import strategies as st

from qfleet_replay.rate_limiter import RateLimiter


def test_rate_limiter_during_warmup_refuses_samples():
    limiter = RateLimiter(ratio=8, tolerance=100, warmup=300)
    limiter.record_insert(299)
    assert not limiter.can_sample
    limiter.record_insert(11)
    assert limiter.can_sample
    assert limiter.sample_deficit == 8 * 10


@given(
    ratio=st.floats(0.01, 100),
    tolerance=st.integers(0, 100),
    operations=st.lists(st.tuples(st.booleans(), st.integers(1, 5000))),
)
def test_rate_limiter_after_any_operations_never_refuses_both_sides(ratio, tolerance, operations):
    limiter = RateLimiter(ratio, tolerance, warmup=300)
    for is_insert, transition_count in operations:
        if is_insert and limiter.can_insert:
            limiter.record_insert(transition_count)
        elif limiter.can_sample:
            limiter.record_sample(transition_count)
        assert limiter.can_insert or limiter.can_sample
        assert limiter.inserted_count >= 300 or limiter.sample_deficit == 0
