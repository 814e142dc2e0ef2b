import pytest

from rlrun.importer import script
from tests.helpers import job, plan, write
from tests.importer.examples import VERL
from tests.importer.test_command import EXPERIMENT, imported, refused

__all__ = ["imported", "refused"]

TRAIN = "python -m verl.trainer.main_ppo"


def launches(text):
    write("train.sh", text)
    return script.read("train.sh", (), {}).launches


def test_a_wrapped_command_is_imported_with_sbatchs_options(imported):
    write("inner.sh", VERL)
    options = "--parsable -N 2 --gres=gpu:h100:8 -p train --time 4:00:00 --exclusive --export=ALL,LR=4e-6"
    imported(f"#SBATCH -A outer\nID=$(sbatch {options} --wrap 'srun bash inner.sh trainer.nnodes=$SLURM_NNODES')")
    run = job("experiment=train").run
    assert (run.launcher.name, run.launcher.partition, run.launcher.account) == ("slurm", "train", None)
    assert (run.launcher.sbatch, run.hardware.name, run.optim.lr) == ({"exclusive": True}, "2x8h100", 4e-6)


def test_submissions_in_a_loop_are_a_sweep(imported):
    write("inner.sh", VERL.replace('"$@"', "trainer.experiment_name=$LR"))
    imported('for r in 1e-6 3e-6; do\ncmd=(sbatch --wrap="LR=$r bash inner.sh")\n"${cmd[@]}"\ndone')
    assert [planned.job.run.optim.lr for planned in plan("sweep=train").runs] == [1e-6, 3e-6]


def test_a_job_has_its_array_its_folder_and_only_exported_variables():
    command = f"cd code\n{TRAIN} a.b=$SLURM_ARRAY_TASK_ID$A${{B:-none}}"
    found = launches(f"export A=x; B=y; sbatch -a 1-2 -D /work --wrap='{command}'")
    assert [(one.words, one.directory) for one in found] == [([f"a.b={n}xnone"], "/work/code") for n in (1, 2)]


def test_options_of_a_job_that_are_unknown_or_secret(imported):
    write("inner.sh", VERL)
    secret = "Zq81xPw93kLm27Vb55"
    result = imported(f'sbatch -A $TEAM -N $N --gres=gpu:$G --export=HF_TOKEN={secret} $MORE --wrap "bash inner.sh"')
    assert secret not in str(result) + EXPERIMENT.read_text()
    assert [value["key"] for value in result["to_fill"]] == ["site.team"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sbatch --wrap 'bash /no/job.sh'", "train.sh:1: the job starts no trainer"),
        ("sbatch job.sh", "Import its script"),
        ("sbatch --wrap 'python sft.py'", "starts sft.py"),
        (f"sbatch --array=0-$N --wrap '{TRAIN}'", "--env SLURM_ARRAY_TASK_ID"),
    ],
)
def test_a_job_that_cannot_be_imported(refused, text, expected):
    assert expected in refused(text)["message"]


@pytest.mark.parametrize(
    "loop",
    [
        "until curl -sf $URL; do sleep 5; done",
        "while ! ray status; do sleep 5; done",
        "while true; do sleep 60; done",
        "while true; do nvidia-smi; sleep 60; done &",
        "(n=0; while :; do n=$((n + 1)); sleep 60; done) &",
        "while [ ! -f /no/ready ]; do sleep 1; done",
        "until [[ -s /no/ready ]]; do sleep 1; ((n++)); [ $n -gt 30 ] && exit 1; done",
        "while true; do if [ -f /no/ready ]; then break; fi; sleep 1; done",
        "while true; do n=$(ray status | grep -c node); [ $n -ge 4 ] && break; sleep 1; done",
        "while true; do curl $URL || { sleep 1; continue; }; break; done",
        "ready() { while :; do [ -e /no/ready ] && return; sleep 1; done; }; ready",
        'while [ -z "$IP" ]; do sleep 1; [ -f /no/ip ] && IP=$(cat /no/ip); done',
    ],
)
def test_a_loop_that_waits_is_passed_over(loop):
    text = f"X=1\n{loop}\n[ -f /no/other ] && X=2\n{TRAIN} a.b=$X"
    assert [one.words for one in launches(text)] == [["a.b=1"]]


def test_what_a_waiting_loop_sets_is_unknown():
    (found,) = launches(f"X=1; while :; do [ -f /no/x ] && {{ X=2; break; }}; sleep 1; done; {TRAIN} a.b=$X")
    assert "\0" in found.words[0]


def test_a_loop_that_counts_and_sleeps_is_followed():
    assert launches(f"n=0; while [ $n -lt 7 ]; do ((n++)); sleep 1; done; {TRAIN} a.b=$n")[0].words == ["a.b=7"]
    assert len(launches(f"n=0; while [ $n -lt 3 ]; do ((n++)); {TRAIN} a.b=$n; sleep 1; done")) == 3
