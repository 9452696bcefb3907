"""The keys of `privacy.dp`."""

from splitfl.job.section import Positive, Section, Shared


class Dp(Section):
    epsilon: Shared[Positive]
