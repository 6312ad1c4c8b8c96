from gardu_agent.hardware.sampler import Sampler
from gardu_agent.hardware.vendor import Reading


def test_samples_cover_all_the_time_once_and_are_cut_where_the_job_changes():
    sampler = Sampler()
    sampler.period_seconds = 4
    for now, owner in enumerate([None, None, "a", "a", "a", "a", "a"]):
        reading = Reading(10 * now, now, 50 + now, 1, 100 * now, 900, 1000, is_hot=now > 3)
        sampler.add(0, owner, reading, now)
    sampler.close("a", keep_open=True)
    idle, first, last = sampler.take(10)
    shown = [(s.attempt_id, s.seconds, s.age_ms, s.energy_joules) for s in (idle, first, last)]
    assert shown == [(None, 1, 9000, 100), ("a", 4, 5000, 400), ("a", 1, 4000, 100)]
    figures = first.utilisation_percent, first.memory_used_mib, first.temperature_c
    assert (*figures, first.clock_fraction, first.hot_fraction) == (35, 5, 55, 0.9, 0.5)
    assert sampler.take(11) == []


def test_energy_comes_from_power_where_the_counter_is_absent_or_starts_again():
    sampler = Sampler()
    sampler.period_seconds = 2
    for now, joules in (0, 900), (2, 5), (4, None):
        sampler.add(0, None, Reading(power_watts=300, energy_joules=joules), now)
    assert [sample.energy_joules for sample in sampler.take(4)] == [600, 600]


def test_the_latest_reading_is_never_another_jobs():
    sampler = Sampler()
    sampler.period_seconds = 2
    for now in range(4):
        sampler.add(0, "a", Reading(now), now)
        assert (sampler.latest("a", 0), sampler.latest("b", 0)) == (Reading(now), None)
    assert sampler.latest("a", 1) is None
