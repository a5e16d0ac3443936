"""The parts of the Redis channel that need no server."""

import pytest

from qfleet.control.redis_channel import RedisChannel


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("redis://:p@ss@host:1/0", "redis://host:1/0"),
        ("rediss://me:p:w@host", "rediss://me@host"),
        ("redis://host:1?password=x&db=2", "redis://host:1?db=2"),
        ("redis://host:1/0", "redis://host:1/0"),
    ],
)
def test_redis_channel_address_for_any_url_omits_password(url, expected_url):
    # The constructor does not connect.
    assert RedisChannel(url, "run1").address == f"{expected_url}#run1"
