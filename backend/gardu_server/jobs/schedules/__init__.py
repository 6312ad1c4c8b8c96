"""Jobs that run at set times. `service` keeps the schedules, and `firing` submits their jobs."""
