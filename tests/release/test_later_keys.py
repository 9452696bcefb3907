"""A job that was stored before a shared key existed has that key's default."""

import pytest

from splitfl.core.errors import InputError
from splitfl.job.fingerprint import check_continuation, job_fingerprint
from splitfl.job.load import build
from splitfl.runs.checkpoints import migrations
from splitfl.transport.wire import splitfl_pb2 as pb

TODAY = job_fingerprint(build({"lora.rank": 2}))
EARLIER = {key: value for key, value in TODAY.items() if key != "lora.dropout"}


def test_a_providers_stored_job_gets_the_key():
    record = {"format_version": 2, "submission": pb.Submission(fingerprint=EARLIER).SerializeToString().hex()}
    opened = pb.Submission.FromString(bytes.fromhex(migrations.provider_job(record)["submission"]))
    assert dict(opened.fingerprint) == TODAY


def test_a_stored_run_goes_on_without_dropout_only():
    check_continuation(migrations.with_later_keys(EARLIER), TODAY)
    with pytest.raises(InputError, match=r"started with lora\.dropout = 0\.0"):
        check_continuation(migrations.with_later_keys(EARLIER), TODAY | {"lora.dropout": "0.1"})
