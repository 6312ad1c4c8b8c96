"""The job spec: what a customer asks for."""

import re
from collections.abc import Container
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.parsing import parse_memory_mib
from gardu.spec import command as spec_command
from gardu.spec import requirements
from gardu.spec import sweep as grids
from gardu.spec.cron import CronLine
from gardu.spec.fields import (
    Count,
    Cpus,
    Image,
    Input,
    Memory,
    Name,
    Note,
    Period,
    Rupiah,
    Seconds,
    Slug,
    Text,
    Whole,
    assignments,
    comma_separated,
    first_problem,
    fold_case,
    listed,
    volume_variable,
    without_nulls,
)
from gardu.spec.job_folder import JobFolder
from gardu.spec.recipes.base import Recipe
from gardu.spec.recipes.catalogue import AnyRecipe
from gardu.spec.sweep import Point, SweepSpec, as_text
from gardu.spec.volume_entry import VolumeEntry

# Linux refuses to start a program when one argument or variable passes 128 KiB.
MAX_ARGUMENT_BYTES = 100_000
_MOST_SWEEP_BYTES = 32 * 2**20  # Of all of a sweep's jobs together.
LONGEST_DEV_NAME = 40  # It is part of a volume's name, and of a host's.
PLATFORM_VARIABLES = frozenset(
    {
        "CUDA_VISIBLE_DEVICES",
        "GARDU_ATTEMPT",
        "GARDU_CHECKPOINT_DIR",
        "GARDU_CHECKPOINT_IS_LOCAL",
        "GARDU_DEVICES",
        "GARDU_ENDPOINT",
        "GARDU_HOSTFILE",
        "GARDU_INPUTS_FILE",
        "GARDU_JOB_ID",
        "GARDU_MODEL_CACHE_DIR",
        "GARDU_MTBF_SECONDS",
        "GARDU_OUTPUT_DIR",
        "GARDU_OUTPUTS_FROM",
        "GARDU_OUTPUTS_FROM_ROOT",
        "GARDU_PROGRESS_FILE",
        "GARDU_RECIPE",
        "GARDU_RESUME_DIR",
        "GARDU_SETUP_DIR",
        "GARDU_SHARD_COUNT",
        "GARDU_SHARD_INDEX",
        "MASTER_ADDR",
        "MASTER_PORT",
        "NNODES",
        "NODE_RANK",
    }
)


def _passable(text: str) -> str:
    if len(text.encode()) > MAX_ARGUMENT_BYTES:
        raise ValueError(Message("spec.too_many_bytes", most=MAX_ARGUMENT_BYTES))
    return text


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,254}", name):
        raise ValueError(Message("spec.not_a_variable"))
    if name in PLATFORM_VARIABLES or name.startswith("GARDU_VOLUME_"):
        raise ValueError(Message("spec.variable_reserved"))
    return name


def _output_glob(text: str) -> str:
    sign, glob = ("!", text[1:]) if text.startswith("!") else ("", text)
    glob = glob.strip().replace("\\", "/")
    if "GARDU_OUTPUT_DIR" in glob:
        raise ValueError(Message("spec.output_dir_glob"))
    if not glob or glob.startswith(("/", "~", "$")) or ".." in glob.split("/"):
        raise ValueError(Message("spec.output_glob"))
    if "," in glob:
        raise ValueError(Message("spec.several_globs"))
    return sign + glob


def python_version(given: object) -> str:
    text = re.sub(r"(?i)^python ?", "", str(given).strip())
    if not re.fullmatch(r"3\.([89]|[1-9][0-9])(\.[0-9]{1,2})?", text):
        raise ValueError(Message("spec.python_version"))  # To JSON, 3.10 is the number 3.1.
    return text


def _setup_lines(given: object) -> object:
    if isinstance(given, list):
        given = "\n".join(line.rstrip("\n") for line in _ARGV.validate_python(given))
    if not isinstance(given, str):
        return given
    if found := re.search(r"\$\{?(GARDU_(VOLUME_\w+|OUTPUT_DIR|CHECKPOINT_DIR))\b", given):
        raise ValueError(Message("spec.not_in_setup", variable=found[1][:80]))
    return given if given.strip() else None


def _keyword(value: object) -> object:
    value = fold_case(value)
    return re.sub("[- ]", "_", value) if isinstance(value, str) else value


Argument = Annotated[Text, AfterValidator(_passable)]
_Variable = Annotated[str, AfterValidator(_variable_name)]
SecretName = Annotated[Name, AfterValidator(_variable_name)]
_Requirement = Annotated[Note, AfterValidator(requirements.checked)]
_Requirements = Annotated[list[_Requirement], BeforeValidator(requirements.entries)]
_Attached = Annotated[Note, AfterValidator(lambda text: str(VolumeEntry.parse(text)))]
_Outputs = Annotated[Note, AfterValidator(lambda text: str(JobFolder.parse_outputs(text)))]
_OutputGlob = Annotated[Name, AfterValidator(_output_glob)]
_SHELL_LINE = TypeAdapter[str](Argument)
_ARGV = TypeAdapter[list[str]](list[Argument])
_GRID_VARIABLES = TypeAdapter[object](dict[str, dict[_Variable, list[Argument]]])


class CommonSpec(Input):
    """What a job and an endpoint's replica have in common."""

    name: Name = Field(description="The name shown in lists.")
    command: str | list[str] | None = Field(
        None,
        description="Shell lines or an argv list, which runs once on each node. A job needs this "
        "or a `recipe`.",
    )
    nodes: Annotated[Count, Field(ge=1, le=4096)] = Field(1, description="How many machines.")
    gpus_per_node: Annotated[Count, Field(le=1024)] = Field(
        1, description="GPUs on each node. With 0, it pays for its `cpus` and `memory` alone."
    )
    cpus: Cpus | None = Field(
        None,
        description="Processors on each node. By default, its GPUs' share of the node's, or 1 "
        "with no GPU.",
    )
    memory: Memory | None = Field(
        None,
        description="Memory on each node, with a unit: `16GB` or `512MiB`. By default, its GPUs' "
        "share of the node's, or 1GiB for each processor with no GPU.",
    )
    exclusive: bool = Field(False, description="Whole nodes, with no other job on them.")
    gpu_type: Slug | None = Field(
        None, description="A type from `gardu prices`. Needed only if the fleet has several."
    )
    region: Slug | None = Field(None, description="Run only in this region.")
    tier: Annotated[Literal["on_demand", "spot"], BeforeValidator(_keyword)] = Field(
        "on_demand", description="`spot` is cheaper, and can be preempted."
    )
    topology: Annotated[Literal["nvlink", "leaf", "fabric"], BeforeValidator(_keyword)] = Field(
        "fabric", description="The loosest link that may lie between the job's nodes."
    )
    project: Slug = Field("default", description="The project that pays.")
    code: Note | None = Field(
        None,
        description="An id from `POST /v1/code`. In a spec file it can be a folder to upload, by "
        "default the file's own.",
    )
    env: Annotated[dict[_Variable, Argument], BeforeValidator(assignments)] = Field(
        {}, max_length=256, description="Environment variables."
    )
    labels: Annotated[dict[Name, Note], BeforeValidator(assignments)] = Field(
        {}, max_length=64, description="Your own tags, by which usage can be grouped."
    )
    grace_period: Seconds = Field(
        30, description="The time from SIGTERM to SIGKILL. The operator sets a cap."
    )
    image: Image | None = Field(None, description="The container image. By default, the pool's.")
    registry_secret: SecretName | None = Field(
        None, description="The secret that holds USER:PASSWORD for the image's registry."
    )
    requirements: _Requirements = Field(
        [],
        max_length=512,
        description="Packages for pip, files in the code that list them, or a `uv.lock`.",
    )
    python: Annotated[str, BeforeValidator(python_version)] | None = Field(
        None, description="A version such as `3.12`. By default, the node's or the image's."
    )
    setup: Annotated[Argument | None, BeforeValidator(_setup_lines)] = Field(
        None, description="Shell lines that run first, unbilled and with no GPU. They are cached."
    )
    secrets: Annotated[list[SecretName], BeforeValidator(comma_separated)] = Field(
        [], max_length=64, description="Secrets to set as variables of the same names."
    )
    volumes: Annotated[list[_Attached], BeforeValidator(comma_separated)] = Field(
        [],
        max_length=64,
        description="Volumes to attach, as NAME, or NAME/FOLDER to fetch only that folder. "
        "Add `:ro` for read-only.",
    )

    @property
    def volume_entries(self) -> list[VolumeEntry]:
        return [VolumeEntry.parse(text) for text in self.volumes]

    @property
    def millicpus(self) -> int | None:
        return round(self.cpus * 1000) if self.cpus else None

    @property
    def memory_mib(self) -> int | None:
        return parse_memory_mib(self.memory) if self.memory else None

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: object) -> object:
        return without_nulls(given, cls)

    @field_validator("command", mode="before")
    @classmethod
    def _read_command(cls, given: object) -> str | list[str]:
        if isinstance(given, dict):
            raise ValueError(Message("spec.command_type"))
        command = (_ARGV if isinstance(given, list) else _SHELL_LINE).validate_python(given)
        if not "".join(command[:1] if isinstance(command, list) else command).strip():
            raise ValueError(Message("spec.command_empty"))
        if isinstance(command, list):
            command = spec_command.joined(command)
        return command if isinstance(command, list) else _passable(command)

    @field_validator("volumes")
    @classmethod
    def _each_once(cls, volumes: list[str]) -> list[str]:
        variables = [volume_variable(VolumeEntry.parse(text).name) for text in volumes]
        if twice := next((name for name in variables if variables.count(name) > 1), None):
            raise ValueError(Message("spec.volume_twice", variable=twice))
        return volumes

    @model_validator(mode="after")
    def _secrets_have_a_use(self) -> Self:
        if self.registry_secret and not self.image:
            raise FieldError("registry_secret", Message("spec.registry_secret_needs_image"))
        self._require_no_secret_in(self.env)
        return self

    @model_validator(mode="after")
    def _does_without_gpus(self) -> Self:
        if self.gpus_per_node == 0 and self.exclusive:
            raise FieldError("exclusive", Message("spec.needs_gpus"))
        if self.gpus_per_node == 0 and self.tier == "spot":
            raise FieldError("tier", Message("spec.spot_needs_gpus"))
        return self

    def _require_no_secret_in(self, variables: Container[str]) -> None:
        for name in self.secrets:
            if name in variables:
                raise FieldError("secrets", Message("spec.secret_is_variable", name=name))


class JobSpec(CommonSpec):
    """A job. Durations are seconds or text such as `15m`; money is rupiah or `Rp1.500.000`."""

    name: Name = Field("job", description="The name shown in lists.")
    kind: Annotated[
        Literal["training", "inference", "batch", "notebook", "dev"], BeforeValidator(_keyword)
    ] = Field(
        "training", description="What sort of work it is. All kinds are scheduled and billed alike."
    )
    recipe: AnyRecipe | None = Field(None, description="A recipe to run in place of `command`.")
    launch: Annotated[Literal["all", "head"], BeforeValidator(_keyword)] = Field(
        "all",
        description="`head` runs the command on node 0 alone, as `mpirun` needs, and the job ends "
        "with it.",
    )
    force: bool = Field(False, description="Run a recipe that the planner says cannot fit.")
    priority: Annotated[Whole, Field(ge=-1000, le=1000)] = Field(
        0, description="Higher goes first, among your organisation's own jobs."
    )
    reservation: Name | None = Field(None, description="Run only inside this reservation.")
    inputs: Note | None = Field(
        None,
        description="A glob over the code folder, which does not follow links to folders. The "
        "files are sorted and divided between the nodes.",
    )
    outputs: Annotated[list[_OutputGlob], BeforeValidator(listed)] | None = Field(
        None,
        max_length=64,
        description="Globs that choose the files of the job's folder to keep. By default, all that "
        "it made or changed there, bar caches and environments.",
    )
    max_runtime: Period | None = Field(
        None, description="Running time, over all attempts, after which the job gets SIGTERM."
    )
    max_cost_idr: Annotated[Rupiah, Field(ge=1)] | None = Field(
        None, description="Spend no more than this, over all attempts."
    )
    hang_timeout: Period = Field(
        600,
        description="Stop after this long with no new step or, before the first, no sign of life.",
    )
    retries: Annotated[Count, Field(le=100)] = Field(
        0, description="New attempts after the job's own failure."
    )
    keep_on_failure: Period | None = Field(
        None,
        description="After its last try has failed, keep the job for this long so that you can get "
        "in. The time is billed, and counts towards `max_runtime` and `max_cost_idr`.",
    )
    idle_timeout: Period | None = Field(
        None,
        description="Stop once all its GPUs, a notebook's kernels, or a dev machine, are idle for "
        "so long.",
    )
    resume_from: Name | None = Field(
        None,
        description="A job whose checkpoints it starts from. It must have ended, or be in `after`.",
    )
    after: Annotated[list[Name], BeforeValidator(comma_separated)] = Field(
        [], max_length=64, description="Ids of jobs or sweeps that must succeed first."
    )
    outputs_from: Annotated[list[_Outputs], BeforeValidator(comma_separated)] = Field(
        [],
        max_length=64,
        description="Jobs whose outputs it reads, each as JOB_ID or JOB_ID/FOLDER. It waits for "
        "them, as for those in `after`.",
    )
    sweep: SweepSpec | None = Field(
        None,
        description="A grid of variables or recipe options, with one job for each combination. "
        "Over REST, use `POST /v1/sweeps`.",
    )
    schedule: CronLine | None = Field(
        None,
        description="A cron line, such as `0 2 * * *`, in the organisation's time zone. The job "
        "runs at those times, and not now.",
    )

    @property
    def output_folders(self) -> list[JobFolder]:
        return [JobFolder.parse_outputs(text) for text in self.outputs_from]

    @property
    def waits_for(self) -> list[str]:
        """The ids of the jobs and sweeps that must succeed first."""
        return [*self.after, *(folder.job_id for folder in self.output_folders)]

    @model_validator(mode="before")
    @classmethod
    def _grid_completes_the_recipe(cls, given: object) -> object:
        return grids.with_first_trials_options(given)

    @field_validator("recipe")
    @classmethod
    def _fits_the_gpus(cls, recipe: Recipe, given: ValidationInfo) -> Recipe:
        """Only a check: the server fills in what is left out, once it knows the GPUs."""
        if given.data.get("gpus_per_node") == 0:
            raise ValueError(Message("spec.needs_gpus"))
        if {"nodes", "gpus_per_node"} <= given.data.keys() and not given.data.get("exclusive"):
            recipe.fitted(given.data["nodes"], given.data["gpus_per_node"])
        return recipe

    @field_validator("inputs")
    @classmethod
    def _stay_in_code_folder(cls, pattern: str) -> str:
        pattern = pattern.replace("\\", "/")
        if not pattern or pattern.startswith("/") or ".." in pattern.split("/"):
            raise ValueError(Message("spec.inputs_glob"))
        return pattern

    @model_validator(mode="after")
    def _reservation_has_a_use(self) -> Self:
        if self.gpus_per_node == 0 and self.reservation:
            raise FieldError("reservation", Message("spec.needs_gpus"))
        return self

    @model_validator(mode="after")
    def _one_thing_to_run(self) -> Self:
        if self.kind == "notebook":
            return self._as_notebook()
        if self.kind == "dev":
            return self._as_dev_machine()
        if self.command is None and self.recipe is None:
            raise FieldError("command", Message("spec.command_required"))
        if self.command is not None and self.recipe is not None:
            raise FieldError("recipe", Message("spec.replaces", key="command"))
        if self.sweep and self.schedule:
            raise FieldError("schedule", Message("schedules.not_with_sweep"))
        if self.launch == "head" and self.recipe is not None:
            raise FieldError("launch", Message("spec.head_needs_command"))
        if self.sweep:
            self._check_sweep(self.sweep)
        return self

    def _check_sweep(self, sweep: SweepSpec) -> None:
        targets = grids.targets_of(sweep, type(self.recipe) if self.recipe else None)
        variables = {variable: sweep.grid[name] for name, variable in targets.variables.items()}
        _GRID_VARIABLES.validate_python({"sweep.grid": variables})
        self._require_no_secret_in(variables)
        each_bytes = len(self.model_dump_json(exclude={"sweep"}))
        each_bytes += sum(max(len(as_text(v)) for v in values) for values in sweep.grid.values())
        if each_bytes * sweep.jobs > _MOST_SWEEP_BYTES:
            raise FieldError("sweep", Message("spec.sweep_too_large", most_bytes=_MOST_SWEEP_BYTES))
        grids.require_each_value_once(sweep)
        trials(self)

    def _as_notebook(self) -> Self:
        self._require_interactive(Message("spec.not_for_notebook"), Message("spec.notebook_nodes"))
        return self

    def _as_dev_machine(self) -> Self:
        self._require_interactive(Message("spec.not_for_dev"), Message("spec.dev_nodes"))
        is_plain = re.fullmatch(r"[a-z0-9]([a-z0-9_-]*[a-z0-9])?", self.name)
        if not is_plain or len(self.name) > LONGEST_DEV_NAME:
            raise FieldError("name", Message("spec.dev_name", most=LONGEST_DEV_NAME))
        home = next(iter(self.volume_entries), None)
        if home is None or home.folder or not home.is_writable:
            raise FieldError("volumes", Message("spec.dev_needs_home"))
        return self

    def _require_interactive(self, does_not_apply: Message, must_be_one: Message) -> None:
        for field in ("command", "recipe", "sweep", "inputs", "schedule", "keep_on_failure"):
            if getattr(self, field) is not None:
                raise FieldError(field, does_not_apply)
        if self.nodes > 1:
            raise FieldError("nodes", must_be_one)


class Trial(NamedTuple):
    """One job of a sweep."""

    number: int
    point: Point
    spec: JobSpec

    @property
    def label(self) -> str:
        values = (f"{name}={as_text(value)[:40]}" for name, value in self.point.items())
        return f"{self.number} ({', '.join(values)})"

    def refusal(self, field: str, problem: Message) -> Message:
        return Message("spec.trial_refused", trial=self.label, field=field, problem=problem)


def trials(spec: JobSpec) -> list[Trial]:
    """Each still has the `sweep`. Raises a validation error for one that is invalid or a repeat."""
    if spec.sweep is None:
        return []
    targets = grids.targets_of(spec.sweep, type(spec.recipe) if spec.recipe else None)
    made = []
    for number, point in enumerate(grids.points(spec.sweep.grid), 1):
        env = spec.env | {variable: point[name] for name, variable in targets.variables.items()}
        own = spec.model_copy(update={"name": f"{spec.name[:95]}-{number}", "env": env})
        made.append(_with_own_recipe(Trial(number, point, own), targets))
    if problem := repeated(made):
        raise grids.located(FieldError("grid", problem), "sweep")
    return made


def repeated(made: list[Trial]) -> Message | None:
    """What to say if two of them would do the same work."""
    first_by_work: dict[tuple[object, ...], Trial] = {}
    for trial in made:
        recipe = trial.spec.recipe
        work = (recipe and recipe.effective().model_dump_json(), *trial.spec.env.values())
        first = first_by_work.setdefault(work, trial)
        if first is not trial:
            return Message("spec.trials_repeat", first=first.label, second=trial.label)
    return None


def _with_own_recipe(trial: Trial, targets: grids.Targets) -> Trial:
    spec = trial.spec
    if spec.recipe is None or not targets.options:
        return trial
    try:
        recipe = grids.recipe_at(trial.point, spec.recipe.model_dump(exclude_unset=True), targets)
        if not spec.exclusive:  # Or only the server knows the GPUs.
            recipe = recipe.fitted(spec.nodes, spec.gpus_per_node)
    except (ValidationError, FieldError) as error:
        cause = error if isinstance(error, FieldError) else first_problem(error)
        problem = trial.refusal(cause.within("recipe").field, cause.problem)
        raise grids.located(FieldError("grid", problem), "sweep") from None
    return trial._replace(spec=spec.model_copy(update={"recipe": recipe}))
