"""Holds the replay ratio at its setting, whatever the speed of actors and learners."""


class RateLimiter:
    """Keeps `sample_deficit = ratio * inserted - sampled` near zero.

    Each side tests the current deficit, not the one that its operation would cause, so inserts and
    samples are never both refused.

    Args:
        ratio: Transitions sampled per transition inserted. None disables the limit.
        tolerance: How far the deficit may move from zero in either direction.
        warmup: The inserts before the first sample. They add nothing to the deficit.
    """

    def __init__(self, ratio: float | None, tolerance: float, warmup: int) -> None:
        self.ratio = ratio
        self.tolerance = tolerance
        self.warmup = warmup
        self.inserted_count = 0
        self.sampled_count = 0
        self.sample_deficit = 0.0

    @property
    def can_insert(self) -> bool:
        """Whether sampling has kept up with inserts."""
        return self.sample_deficit <= self.tolerance

    @property
    def can_sample(self) -> bool:
        """Whether the warmup is over, and inserts have kept up with sampling."""
        return self.inserted_count >= self.warmup and self.sample_deficit >= -self.tolerance

    def set_ratio(self, ratio: float | None) -> None:
        """Change the ratio for later inserts. None also clears the deficit."""
        self.ratio = ratio
        if not ratio:
            self.sample_deficit = 0.0

    def record_insert(self, transition_count: int) -> None:
        """Count inserted transitions."""
        self.inserted_count += transition_count
        if self.ratio:
            count_after_warmup = min(transition_count, max(self.inserted_count - self.warmup, 0))
            self.sample_deficit += self.ratio * count_after_warmup

    def record_sample(self, transition_count: int) -> None:
        """Count sampled transitions."""
        self.sampled_count += transition_count
        if self.ratio:
            self.sample_deficit -= transition_count
