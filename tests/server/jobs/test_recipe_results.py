import pytest

from gardu_server.core.errors import Invalid


def test_a_model_too_large_to_output_is_refused_at_submission(new_world):
    customer = new_world(max_output_bytes=800 * 1024).customer()
    with pytest.raises(Invalid, match=r"about 834\.2 KiB, .* at most 800 KiB") as refused:
        customer.submit(command=None, recipe={"name": "pretrain"}, force=True)
    assert refused.value.code == "outputs_too_large"
    job_id = customer.submit(command=None, recipe={"name": "pretrain", "export": False})
    assert customer.job(job_id).state == "queued"
