"""What `gardu run --dry-run` says of a sweep."""

from gardu.spec import sweep
from gardu.spec.job import JobSpec, trials
from gardu.terminal import print_rows


def print_trials(spec: JobSpec) -> None:
    """A row for each job, with all that differs between them, such as a layout that follows."""
    settings_by_job = {trial.spec.name: _settings(trial.spec) for trial in trials(spec)}
    values_by_name: dict[str, set[str]] = {}
    for settings in settings_by_job.values():
        for name, value in settings.items():
            values_by_name.setdefault(name, set()).add(value)
    names = [name for name, values in values_by_name.items() if len(values) > 1]
    rows = [(job, *map(settings.get, names)) for job, settings in settings_by_job.items()]
    print()
    print_rows([("JOB", *names), *rows])


def _settings(spec: JobSpec) -> dict[str, str]:
    settings: dict[str, object] = {}
    for option, value in (spec.recipe.model_dump() if spec.recipe else {}).items():
        if isinstance(value, dict):
            settings |= {f"{option}.{name}": inner for name, inner in value.items()}
        else:
            settings[option] = value
    return {name: sweep.as_text(value) for name, value in (settings | spec.env).items()}
