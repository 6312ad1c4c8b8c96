"""Folders of volumes and of other jobs' outputs, as people type them."""

import pytest

from gardu.errors import InputError
from gardu.spec.loading import build_spec

JOB = "job_" + "0123abcd" * 3


@pytest.mark.parametrize(
    ("field", "typed", "understood"),
    [
        ("volumes", "Data : RW", "data"),
        ("volumes", "data/:ro", "data:ro"),
        ("volumes", "DATA/Train/2024/:RO", "data/Train/2024:ro"),
        ("volumes", "data/ro", "data/ro"),
        ("volumes", "data\\./my set\\ñ : ro", "data/my set/ñ:ro"),
        ("outputs_from", f" {JOB.upper()} ", JOB),
        ("outputs_from", f"{JOB}.outputs:/Model/", f"{JOB}/Model"),
        ("outputs_from", f"{JOB}\\a\\b", f"{JOB}/a/b"),
    ],
)
def test_each_form_has_one_meaning(field, typed, understood):
    for text in typed, understood:
        assert getattr(build_spec({"command": "x", field: text}), field) == [understood]


@pytest.mark.parametrize(
    ("field", "typed", "cause"),
    [
        ("volumes", "data/train:readonly", "with :ro for read-only"),
        ("volumes", "data:/mnt/data", "finds it at .GARDU_VOLUME_DATA"),
        ("volumes", "data:ro/train", "with :ro for read-only"),
        ("volumes", "data/../other", "outside"),
        ("volumes", "/data", "volumes"),
        ("volumes", "data/a, data/b", "GARDU_VOLUME_DATA"),
        ("outputs_from", "sweep_1", "for a sweep, name its jobs"),
        ("outputs_from", f"{JOB}/../x", "outside"),
        ("outputs_from", f"{JOB}.checkpoints", "resume_from"),
    ],
)
def test_a_mistake_is_named(field, typed, cause):
    with pytest.raises(InputError, match=cause):
        build_spec({"command": "x", field: typed})
