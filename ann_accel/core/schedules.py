"""Learning-rate schedules."""

from typing import NamedTuple

from ann_accel.core import Array, Namespace

RATE_CUT, SMALLEST_RATE = 5.0, 1e-6  # for the adaptive schedule


class Schedule(NamedTuple):
    rate: float  # at the start
    kind: str = "constant"  # or "cosine", "invscaling" or "adaptive"
    power: float = 0.5  # of "invscaling"
    period: int = 1  # of "cosine", in epochs

    def rates(
        self, xp: Namespace, epochs: int, rows: Array, n_rows: int, samples: int, cuts: int
    ) -> Array:
        """Return the rate so many `rows` into an epoch of `n_rows`.

        `epochs`, `samples` and `cuts` count what came before that epoch.
        """
        if self.kind == "cosine":  # The rate falls to zero along half a cosine.
            progress = (epochs % self.period + rows / n_rows) / self.period
            return self.rate * 0.5 * (1.0 + xp.cos(xp.pi * progress))
        if self.kind == "invscaling":
            return self.rate / (samples + 1) ** self.power
        return self.rate / RATE_CUT ** (cuts if self.kind == "adaptive" else 0)

    def rate_after_cut(self, cuts: int) -> float | None:
        """Return the rate after one more cut, or None if training should stop instead."""
        rate = self.rate / RATE_CUT**cuts
        return rate / RATE_CUT if self.kind == "adaptive" and rate > SMALLEST_RATE else None
