"""`#SBATCH` lines mean what sbatch(1) says, and one that cannot be honoured is named."""

import pytest

from gardu import InputError
from gardu.spec.loading import build_spec
from gardu.spec.sbatch import BatchScript


def script_of(*directives, **flags):
    lines = ["#!/bin/bash", *(f"#SBATCH {line}" for line in directives), "true"]
    return BatchScript("\n".join(lines), flags)


def spec_of(*directives, **flags):
    return build_spec({"command": "true"} | script_of(*directives, **flags).fields)


@pytest.mark.parametrize(
    ("directives", "nodes", "gpus", "cpus", "memory_mib"),
    [
        (["-N2 --gres=gpu:4 --mem 16G  # of 512"], 2, 4, None, 16384),
        (["--nodes 1", "--nodes=3", "--gres=gpu", "--mem=500"], 3, 1, None, 500),
        (["-N 2-4", "--gres=tmp:10G,gpu:a100:8", "--mem=20gb"], 2, 8, None, 20480),
        (["--gres=gpu:1g.5gb", "--mem=0"], 1, 1, None, None),
        (["-N4", "-G 16", "--cpus-per-gpu=3", "--mem-per-gpu=1G"], 4, 4, 12, 4096),
        (["-n 8", "--tasks-per-node=4", "--gpus-per-task=1", "-c2"], 2, 4, 8, None),
        (["-N2", "-n4", "--gpus-per-node=v100:2", "-c 3", "--mem-per-cpu=1G"], 2, 2, 6, 6144),
        (["-N2", "--ntasks-per-node=3", "--exclusive"], 2, 0, 3, None),
        (["--gres=gpu:0", "-c4", "--mem-per-cpu=2G"], 1, 0, 4, 8192),
    ],
    ids=str,
)
def test_the_size_of_the_job(directives, nodes, gpus, cpus, memory_mib):
    spec = spec_of(*directives)
    found = spec.launch, spec.nodes, spec.gpus_per_node, spec.cpus, spec.memory_mib
    assert found == ("head", nodes, gpus, cpus, memory_mib)


@pytest.mark.parametrize(
    ("text", "minutes"),
    {"90": 90, "10:01": 11, "1:30:00": 90, "2-1": 2940, "1-0:30": 1470, "0-01:02:00": 62}.items(),
)
def test_each_form_of_a_time(text, minutes):
    assert spec_of(f"--time={text}").max_runtime == minutes * 60


@pytest.mark.parametrize("text", ["0", "UNLIMITED"])
def test_no_time_limit(text):
    assert spec_of(f"-t {text}").max_runtime is None


@pytest.mark.parametrize(
    ("text", "indexes", "at_once"),
    [("0-15:4", "0 4 8 12", None), ("7,1-3,2%2", "1 2 3 7", 2), ("5", "5", None)],
)
def test_an_array_is_a_sweep(text, indexes, at_once):
    spec = spec_of(f"--array={text}")
    assert spec.sweep.grid == {"SLURM_ARRAY_TASK_ID": indexes.split()}
    assert (spec.sweep.max_concurrent, spec.env["SLURM_ARRAY_TASK_MAX"]) == (
        at_once,
        indexes.split()[-1],
    )


def test_an_option_replaces_its_directive_and_each_node_keeps_its_tasks():
    directives = "--job 'my run' -N2 -n8 -c24 -t 5", "--export=ALL,A=1,B=2"
    spec = spec_of(*directives, nodes=3, cpus="8", max_runtime="1h", env={"B": "3"})
    assert (spec.name, spec.nodes, spec.max_runtime) == ("my run", 3, 3600)
    assert [spec.env[name] for name in ("SLURM_NTASKS", "A", "B")] == ["12", "1", "3"]
    assert (spec.cpus, spec.env["SLURM_CPUS_PER_TASK"]) == (8, "2")


def test_all_that_is_not_honoured_is_named():
    text = "#SBATCH -p gpu --gres=gpu:h100:2\n##SBATCH -N 9\n #SBATCH -N 8\n#SBATCH --nice\n"
    script = BatchScript(f"{text}true\n#SBATCH -N 7", {})
    starts = [note.split(";")[0].split(",")[0] for note in script.notes]
    assert (script.fields["nodes"], starts) == (
        1,
        [
            "line 1: --gres: the type h100 is not honoured",
            "line 1: --partition: not honoured",
            "line 3: ignored",
            "line 4: --nice: not honoured",
            "line 6: ignored",
        ],
    )
    no_gpu, exclusive = script_of("--exclusive").notes
    assert ("gets none" in no_gpu, "--exclusive: not honoured" in exclusive) == (True, True)
    assert spec_of("--exclusive", gpus_per_node=8).exclusive


def test_a_script_that_is_shrunk_to_part_of_a_node_shares_it():
    assert spec_of("--exclusive -G 8", gpus_per_node=8).exclusive
    assert not spec_of("--exclusive -G 8", gpus_per_node=1).exclusive
    [note] = script_of("--exclusive -G 8", gpus_per_node=1).notes
    assert note.startswith("line 2: --exclusive: not honoured")


def test_each_line_that_needs_the_clusters_software_is_named_unless_an_image_may_have_it():
    text = "#SBATCH -G 1\nmodule load cuda\n  source activate ml\n. ~/env/bin/activate\n"
    text += "# module purge\nmodule=a\npython -m venv env\nsource env/bin/activate"
    notes = BatchScript(text, {}).notes
    assert [note[:6] for note in notes if "--package" in note] == ["line 2", "line 3", "line 4"]
    assert BatchScript(text, {"image": "conda"}).notes == []


@pytest.mark.parametrize(
    ("directive", "words"),
    [
        ("--dependency=afterok:1", "give --after"),
        ("-D /home/me", "--chdir: cannot be honoured"),
        ("--tres-per-task=gres/gpu:1", "write --gpus-per-task"),
        ("--nodez=2", "'--nodez=2' is not an option"),
        ("--node=2", "--node may mean"),
        ("\u2013-nodes=2", "is not an option"),
        ("--nodes", "needs a value"),
        ("--nodes=$N", r"cannot read '\$N'"),
        ("--nodes=0", "cannot read '0'"),
        ("--time=1h", "HH:MM:SS"),
        ("--mem=1.5G", "such as 16G"),
        ("-N2 --gpus=3", "do not divide"),
        ("--array=5-1", "runs backwards"),
        ("--array=0-999999999", "at most 1000"),
        ("-J 'a", "not closed"),
        ("hetjob", "each part"),
    ],
)
def test_what_cannot_be_read_or_would_run_something_else_is_refused(directive, words):
    with pytest.raises(InputError, match=f"^line 2: .*{words}"):
        script_of(directive)
