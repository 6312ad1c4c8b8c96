"""What is refused before the meter starts, and what only looks as if it should be."""

import asyncio
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from gardu_agent.context import AttemptContext, SetupResult
from gardu_agent.errors import AttemptError
from gardu_agent.hardware.discovery import Inventory
from gardu_agent.runtimes.base import host_environment
from gardu_agent.runtimes.process import ProcessRuntime
from gardu_agent.storage.workspace import Workspace
from gardu_agent.workloads.command import Command

TRAINER = "from transformers import Trainer\ntrainer = Trainer(model)\n"
FILES = {
    "train.py": "",
    "src/fit.py": "",
    "data/rows.csv": "",
    "trainer.py": TRAINER,
    "mac.py": "#!/opt/homebrew/bin/absent\n",
    "alone.sh": "torchrun --standalone train.py",
    "lenient.sh": "module load cuda\npython train.py",
    "careful.sh": "#!/bin/bash -e\nmodule load cuda\npython train.py",
    "unclosed.sh": "echo a\nif true; then\n",
    "slurm.sh": "srun python train.py",
    "ranks.sh": "SLURM_PROCID=0",
    "packed.sh": "tail -n 1 $0\nexit\n)))",
}


@pytest.fixture
def prepare(tmp_path):
    """Prepares a command on a node whose set-up commands are plain subprocesses."""
    workspace = Workspace(tmp_path / "attempts/att")

    def go(command, files=FILES, image_path=None, gpus=(), **fields):
        workspace.create()
        for name, text in files.items():
            (workspace.work / name).parent.mkdir(exist_ok=True)
            (workspace.work / name).write_bytes(text.encode())
        env = {"PATH": image_path or host_environment()["PATH"], "HOME": str(workspace.home)}

        async def run(argv, *_):
            done = subprocess.run(argv, cwd=workspace.work, env=env, capture_output=True, text=True)
            return SetupResult(done.returncode, done.stdout.splitlines())

        job = {"attempt_id": "att", "command": command, "env": {}, "secrets": {}, "devices": [0]}
        job |= {"nodes": 1, "node_rank": 0, "code_id": None, "inputs": None, "requirements": []}
        job |= {"outbound": None, "launch": "all"}
        inventory = Inventory("any", 2, gpus)
        node = SimpleNamespace(runtime=ProcessRuntime(), inventory=inventory, data_dir=tmp_path)
        context = AttemptContext(node, SimpleNamespace(**job | fields), on_change=None)
        context.image, context.run_setup = image_path, run
        context.add_mount(workspace.tmp, "/tmp")
        context.add_mount(workspace.gang, "gang", "GARDU_HOSTFILE")
        try:
            asyncio.run(Command(context).prepare())
        except AttemptError as error:
            return str(error.failure.message)
        return None

    go.workspace = workspace
    yield go
    workspace.remove()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("echo a\necho 'b\n", "Line 2 of the command: echo 'b"),
        ("bash unclosed.sh", "syntax error"),
        ("python - <<E\nprint(1)\n  E\npython train.py", "Line 3 of the command: E"),
        ("python train.py \\ \n  --lr 1", "starts with an option"),
        ("python train.py ^\n  --lr 1", "starts with an option"),
        ("nohup python train.py > log 2>&1 &\necho started $!", "Add a last line 'wait'"),
        ("for n in 1 2; do\n  python train.py $n &\ndone", "Line 2 of the command"),
        ("python train.py \u2013lr 1", "typographic dash"),
        (["python", "train.py", "\u2014lr=1"], "typographic dash"),
        ("python train.py --name \u201cmy run\u201d", "typographic quote"),
        ("python\u00a0train.py", "Cannot run 'python\\xa0train.py'"),
        ("python .\\train.py", "Write ./train.py"),
        ("python train.py --data=data\\rows.csv", "Write data/rows.csv"),
        ("python train.py --out %GARDU_OUTPUT_DIR%", "Write $GARDU_OUTPUT_DIR"),
        ("python train.py --out $env:HOME", "Write $HOME"),
        ("set LR=1\npython train.py", "export NAME=VALUE"),
        ("py train.py", "Write python"),
        ("train.py", "Write ./train.py"),
        ("./train.py", "has no #! line"),
        ("./mac.py", "names '/opt/homebrew/bin/absent'"),
        ("python fit.py", "Did you mean 'src/fit.py'?"),
        ("cd src && torchrun --nproc-per-node 1 train.py", "Did you mean 'train.py'?"),
        ("python ../other/absent.py", "only the folder that was uploaded"),
        ("cd /Users/me/project\npython train.py", "There is no '/Users/me/project'"),
        ("source ~/.bashrc\npython train.py", "home starts empty"),
        ("source venv/bin/activate\npython train.py", "There is no 'venv/bin/activate'"),
        (["python train.py"], "Cannot run 'python train.py'"),
        (["python", "train.py", "&&", "python", "train.py"], "No shell reads a list"),
        ("python train.py\nsrun python train.py", "There is no srun"),
        ("python train.py\nmodule load cuda", "Cannot run 'module': a job has no modules"),
        ("./careful.sh", "Line 2 of careful.sh"),
        ("conda activate torch\npython train.py", "conda shell.bash hook"),
        ("cd $SLURM_SUBMIT_DIR\npython train.py", "SLURM_SUBMIT_DIR is not set"),
        ("#!/bin/bash\n#SBATCH --nodes=2\npython train.py", "'nodes: 2'"),
        ("#SBATCH --gres=gpu:a100:8\npython train.py", "'gpus_per_node: 8'"),
        ("#SBATCH -a 0-9\npython train.py", "a sweep"),
        ("torchrun --nnodes 2 train.py", "wait for 2 nodes, and the job has 1"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(prepare, command, words):
    assert words in (prepare(command) or "it was accepted")


@pytest.mark.parametrize(
    "command",
    [
        *("python3 train.py", "cd src\npython fit.py", "bash lenient.sh", "sh packed.sh"),
        *("echo 1 > new.py\npython new.py", "pip install tool && tool", "python -m absent"),
        *("module load cuda || true\npython train.py", "set +e\nabsent\ncd absent"),
        *("command -v srun && srun a", 'if [ -n "$SLURM_JOB_ID" ]; then srun a; fi'),
        *("command -v srun || exit 0\nsrun a", 'srun() { "$@"; }\nsrun python train.py'),
        *("export PATH=$PWD/bin:$PATH\nown", "echo \u201ca\u201d \u2013b %HOME% $SLURM_JOB_ID"),
        *(
            "python train.py '\u201ca' --date %Y%m%d --out out_$SLURM_JOB_ID",
            "a() { :; }; a & wait",
        ),
        *("python train.py ${SLURM_PROCID:-0} 'a\\b'", "#SBATCH -N 1\n#SBATCH -t 1:00\ntrue"),
        *(["python", "train.py", "--sep", "|"], ["python", "$GARDU_VOLUME_A/train.py"]),
        '[ -n "$SLURM_JOB_ID" ] && srun a\ncd "$SLURM_SUBMIT_DIR"',
        "source ranks.sh\npython train.py $SLURM_PROCID",
        "if command -v srun; then bash slurm.sh; else python train.py; fi",
        "sed -i s/srun// slurm.sh\nbash slurm.sh",
        "srun python train.py || python train.py",
        "[ -f x ] && bash unclosed.sh\ntrue",
        "PATH=/opt/modules:$PATH ./careful.sh",
        "absent >/dev/null 2>&1 && export DEVICE=cuda\nabsent && FOUND=1\ntrue",
        'sed -e "s/%HOME%/$HOME/" train.py',
        "cat > job <<E\n#SBATCH --array=1-3\nE",
        "export HOME=$PWD\nsource ~/ranks.sh",
        "set lr=1\npython train.py $1",
        *("python trainer.py", "bash alone.sh", "deepspeed train.py", "bash -c 'python train.py'"),
    ],
    ids=str,
)
def test_what_may_work_is_let_through(prepare, command):
    assert prepare(command) is None


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("torchrun --standalone --nproc_per_node=1 train.py", "With --standalone"),
        ("NODE_RANK=0\ntorchrun --nnodes 1 --node_rank $NODE_RANK train.py", "With --nnodes 1"),
        ("bash alone.sh", "Line 1 of alone.sh"),
        ("python -m torch.distributed.run --nnodes 1 train.py", "With --nnodes 1"),
        ("torchrun --nnodes=2 --node_rank=0 train.py", "With --node_rank 0"),
        ("torchrun --master-addr localhost train.py", "With --master_addr localhost"),
        (["accelerate", "launch", "--num_machines", "1", "train.py"], "With --num_machines 1"),
        ("accelerate launch --num_processes 1 train.py", "With --num_processes 1"),
        ("true\n/opt/env/bin/accelerate launch train.py", "Accelerate would train on each node"),
        ("uv run --frozen accelerate launch train.py", "Accelerate would train on each node"),
        ("deepspeed --num_gpus 1 train.py", "own deepspeed. Give the job 'launch: head'"),
        ("mpirun -np 2 python train.py", "own mpirun. Give the job 'launch: head'"),
        ("NNODES=1\ntorchrun --nnodes $NNODES train.py\npython trainer.py", "Under plain python"),
        ("python -u trainer.py", "Under plain python"),
    ],
)
def test_two_nodes_may_not_train_each_alone(prepare, command, words):
    assert words in (prepare(command, nodes=2) or "it was accepted")


@pytest.mark.parametrize(
    "command",
    [
        "torchrun train.py --standalone --nnodes 1",
        "torchrun --nnodes $NNODES --node_rank $NODE_RANK train.py",
        "torchrun --standalone train.py --fold $GARDU_SHARD_INDEX",
        "python trainer.py --fold $NODE_RANK",
        "python train.py",
        "torchrun --nnodes $NNODES trainer.py\npython trainer.py --evaluate",
        "python trainer.py --rank $PET_NODE_RANK",
        "torchrun trainer.py\npython trainer.py --evaluate",
        "accelerate launch train.py\ntorchrun --standalone train.py --evaluate",
        "#SBATCH --nodes=8\ntorchrun train.py",
        "accelerate launch --num_processes 2 train.py",
    ],
)
def test_two_nodes_may_span_the_job_or_share_out_its_work(prepare, command):
    assert prepare(command, nodes=2) is None


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("torchrun train.py", "Only node 0 would start torchrun"),
        ("accelerate launch train.py --deepspeed zero.json", "Only node 0 would start accelerate"),
        ("python trainer.py", "Under plain python"),
        ("deepspeed train.py", "accepted"),
        ("python train.py", "accepted"),
        ("ssh node-1 torchrun train.py &\ntorchrun train.py\nwait", "accepted"),
    ],
)
def test_a_head_may_not_leave_its_other_nodes_idle(prepare, command, words):
    assert words in (prepare(command, nodes=2, launch="head") or "it was accepted")


def test_the_deepspeed_launcher_may_not_renumber_gpus_that_other_jobs_have(prepare):
    assert "other jobs' GPUs" in prepare("deepspeed train.py", gpus=("mine", "theirs"))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("echo a\nif [[ a = a ]]; then echo b; fi", "needs bash"),
        ("echo a &> log", "needs bash"),
        ("echo a\nb=(1 2)", "Line 2 of the command"),
    ],
)
def test_an_image_with_no_bash_refuses_what_its_shell_would_misread(
    prepare, tmp_path, command, words
):
    if "dash" not in str(tmp_path.joinpath(shutil.which("sh")).resolve()):
        pytest.skip("/bin/sh is not dash")
    assert words in prepare(command, image_path=str(tmp_path))
    assert prepare(command, image_path=host_environment()["PATH"]) is None


def test_a_gang_has_ssh_in_an_image_with_none(prepare, tmp_path):
    assert "Cannot run 'ssh'" in prepare("ssh node-1 true", image_path=str(tmp_path))
    assert prepare("ssh node-1 true", image_path=str(tmp_path), nodes=2) is None


def test_a_refusal_shows_no_secret(prepare):
    secrets = {"KEY": "hunter22"}
    for command in "python hunter22.py --key hunter22", "echo hunter22 )":
        message = prepare(command, secrets=secrets)
        assert ("***" in message, "hunter" in message) == (True, False)


def test_a_variable_in_env_is_not_named_as_on_windows(prepare):
    assert "Write $PATH" in prepare("true", env={"PATH": "%PATH%;C:\\tools"})
    assert prepare("true", env={"FORMAT": "%HOME%", "DATE": "%Y%m%d"}) is None


def test_only_scripts_lose_their_line_ends(prepare):
    files = dict.fromkeys(("run.sh", "data/sample.sh", "rows.csv", "train.py"), "true\r\n")
    assert prepare("python train.py", files, inputs="data/*") is None
    changed = [name for name in files if b"\r" not in (prepare.workspace.work / name).read_bytes()]
    assert changed == ["run.sh"]


def test_a_refusal_masks_a_secret_that_the_command_spells_out(prepare):
    refusal = prepare("python hunter2.py", secrets={"WORD": "hunter2"})
    assert "There is no '***.py'" in refusal
    assert "hunter2" not in refusal
