"""The keys of `privacy.attestation`."""

from splitfl.job.section import Paths, Section


class Attestation(Section):
    measurements: Paths
