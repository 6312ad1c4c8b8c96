from pydantic import BaseModel

from gardu.cli.output import show_list


class Row(BaseModel):
    job_id: str
    paid_idr: int | None
    size_bytes: int


def test_a_lists_columns_are_named_and_formatted_by_their_fields(capsys):
    rows = [
        Row(job_id="a", paid_idr=1500, size_bytes=2048),
        Row(job_id="b", paid_idr=None, size_bytes=1),
    ]
    show_list(rows, False, "job_id paid_idr disk=size_bytes is_a", is_a=lambda r: r.job_id == "a")
    assert capsys.readouterr().out.splitlines() == [
        "JOB  PAID     DISK     IS-A",
        "a    Rp1.500  2 KiB    True",
        "b    -        1 bytes  False",
    ]
