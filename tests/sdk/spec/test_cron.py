from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from gardu.errors import InputError
from gardu.spec import cron
from gardu.spec.loading import build_spec, load_spec


@pytest.mark.parametrize(
    ("typed", "line"),
    [
        ("0 2 * * *", "0 2 * * *"),
        ("  0   2\t* *\u00a0* \n", "0 2 * * *"),
        ("30 6 * jan-mar Mon-Fri", "30 6 * JAN-MAR MON-FRI"),
        ("@daily", "0 0 * * *"),
        ("Hourly", "0 * * * *"),
        ("0 0 29 2 *", "0 0 29 2 *"),
        ("*/60 */24 L * 7", "*/60 */24 L * 7"),
    ],
)
def test_a_line_is_read_as_it_was_meant(typed, line):
    assert build_spec({"command": "x", "schedule": typed}).schedule == line
    assert cron.in_words(line)


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("0 0 2 * * *", "needs five fields"),
        ("0 2 * *", "needs five fields"),
        ("CRON_TZ=UTC 0 2 * * *", "the time zone"),
        ("@reboot", "needs five fields"),
        ("", "needs five fields"),
        (2, "needs five fields"),
        ("60 2 * * *", "the minute, from 0 to 59, and cannot be '60'"),
        ("*/0 * * * *", "the minute"),
        ("0 24 * * *", "the hour"),
        ("0 2 0 * *", "the day of the month"),
        ("0 2 * 13 *", "the month"),
        ("0 2 * * senin", "the day of the week"),
        ("*/90 * * * *", "can be at most 60"),
        ("0 0 30 2 *", "never comes"),
        ("0 0 */31 2 MON#5", "never comes"),
    ],
)
def test_a_mistyped_line_says_what_is_wrong(typed, problem):
    with pytest.raises(InputError, match=f"schedule: .*{problem}"):
        build_spec({"command": "x", "schedule": typed})


@pytest.mark.parametrize(
    ("typed", "line"),
    [
        ("*/5 * * * *", "*/5 * * * *"),
        ("* * * * MON#2  # A comment", "* * * * MON#2"),
        ("@daily\r", "0 0 * * *"),
    ],
)
def test_a_line_needs_no_quotes_in_yaml(tmp_path, typed, line):
    (tmp_path / "job.yaml").write_text(f"schedule: {typed}\ncommand: x\n")
    assert load_spec(tmp_path / "job.yaml").schedule == line


@pytest.mark.parametrize(
    "spec", [{"kind": "notebook"}, {"command": "x", "sweep": {"grid": {"A": [1, 2]}}}]
)
def test_a_notebook_or_a_sweep_has_no_schedule(spec):
    with pytest.raises(InputError, match="schedule: "):
        build_spec(spec | {"schedule": "@daily"})


# Amsterdam's clocks go from 02:00 to 03:00 on 28 March 2027, and from 03:00 to 02:00 on 31 October.
@pytest.mark.parametrize(
    ("line", "times"),
    [
        pytest.param("30 2 * * *", "03-27T01:30 03-28T01:00 03-29T00:30", id="skipped-hour"),
        pytest.param("0,30 2 * * *", "03-27T01:30 03-28T01:00 03-29T00:00", id="two-skipped"),
        pytest.param("30 2 * * *", "10-30T00:30 10-31T00:30 11-01T01:30", id="repeated-hour"),
        pytest.param("30 2 * * *", "10-31T01:10 11-01T01:30", id="from-the-second-time-round"),
        pytest.param("30 * * * *", "10-31T00:30 10-31T01:30 10-31T02:30", id="hourly-in-autumn"),
        pytest.param("30 * * * *", "03-28T00:30 03-28T01:30 03-28T02:30", id="hourly-in-spring"),
    ],
)
def test_a_change_of_the_clocks_neither_loses_nor_doubles_a_run(line, times):
    in_utc = [datetime.fromisoformat(f"2027-{time}Z") for time in times.split()]
    zone = ZoneInfo("Europe/Amsterdam")
    assert [cron.next_after(line, time, zone) for time in in_utc[:-1]] == in_utc[1:]
