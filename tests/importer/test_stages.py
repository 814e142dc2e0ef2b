import pytest

from rlrun.findings import RlrunError
from rlrun.importer import script
from tests.helpers import job, write
from tests.importer.examples import VERL
from tests.importer.test_command import imported, messages, refused

__all__ = ["imported", "refused"]

TRAIN = "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=$M trainer.save_freq=5 data.seed=$i"
OWN = f"{TRAIN} trainer.default_local_dir=/out/$i"
SKYRL = "python -m skyrl.train.entrypoints.main_base trainer.policy.model.path=$M trainer.seed=$i"
SLIME = "python train.py --rollout-batch-size 8 --hf-checkpoint /models/base --seed $i"


def read(body, line=None):
    write("train.sh", f"M=/models/base\nfor i in 1 2 3; do\n{body}\ndone\n")
    return script.read("train.sh", (), {}, line=line)


@pytest.mark.parametrize(
    "body",
    [
        f"{OWN}; M=/out/$i/global_step_50/actor/huggingface",
        f"{OWN}; M=/out/$i/global_step_$(cat /out/$i/latest)/actor",
        f"{OWN}; M=$(ls -d /out/$i/global_step_* | sort -V | tail -1)/actor",
        f"{OWN}; M=$(< /notes/best)",
        f"{OWN}; read M < /notes/best",
        f"M=$(cat /notes/best); {OWN}",
        f"M=$(ls -dt /out/*/hf | head -1); {OWN}",
        f"{OWN}; python -m verl.model_merger merge --local_dir /out/$i/actor --target_dir /hf/$i; M=/hf/$i",
        f"{OWN}; python merge.py --stage $i /hf/$i; M=/hf/$i",
        f"{OWN}; python to_hf.py /out/$i /tmp/hf; mv /tmp/hf /hf/$i; M=/hf/$i",
        f"{OWN}; python to_hf.py --input /out/$i --output $M",
        f"{OWN}; ln -sfn /out/$i/hf $M",
        f"{OWN}; if [ -d /out/$i/hf ]; then M=/out/$i/hf; fi",
        f"P=/out/$((i - 1))/hf; [ -d $P ] && M=$P; {OWN}",
        f"{OWN} data.train_files=[/data/$i.parquet]; python sample.py --model /out/$i --out /data/$((i + 1)).parquet",
        f"{OWN} trainer.resume_mode=resume_path trainer.resume_from_path=/out/$((i - 1))/global_step_9",
        f"{TRAIN} trainer.project_name=p trainer.experiment_name=s$i; M=$PWD/checkpoints/p/s$i/hf",
        f"{TRAIN} trainer.experiment_name=s$i 'trainer.default_local_dir=/o/${{trainer.experiment_name}}'; M=/o/s$i/hf",
        f"{TRAIN} trainer.default_local_dir=$ROOT/$i; M=$ROOT/$i/hf",
        f"{TRAIN} trainer.default_local_dir=/out",
        f"{TRAIN} trainer.total_epochs=$i",
        f"{SKYRL} trainer.ckpt_path=/out/$i trainer.export_path=/hf/$i; M=/hf/$i/global_step_9/policy",
        f"{SKYRL} trainer.ckpt_path=/out",
        f"{SLIME} --save /out/$i --load /out/$((i - 1))",
        f"{SLIME} --save /out/$i --ref-load $M; M=/out/$i/",
        f"{SLIME} --save /out --load /out",
        f'sbatch --wrap "{OWN}"; M=/out/$i/hf',
    ],
)
def test_stages_are_no_sweep(body):
    with pytest.raises(RlrunError) as caught:
        read(body)
    (finding,) = caught.value.findings
    assert finding.code == "stages-not-a-sweep"
    assert finding.message.startswith("train.sh:3: pass 2 ")
    assert len(read(body, line=3).launches) == 1


@pytest.mark.parametrize(
    "body",
    [
        OWN,
        f"M=/out/1$i; {OWN}",
        f"mkdir -p /out/$i /models; {OWN} | tee /out/$i/log; [ -f /out/$i/log ] || exit 1",
        f"[ -d /out/$i ] && continue; {OWN}",
        f"{OWN}; python merge.py --base $M --local_dir /out/$i --target_dir /hf/$i",
        f"M=/models/$i; {OWN}; python score.py /out/$i --models /models --base $M; cp /out/$i/scores /models",
        f"M=$(hf download Qwen/Qwen3-4B); {OWN}; python score.py /out/$i",
        f"M=$(ls -d /cache/snapshots/* | head -1); {OWN}",
        f"{TRAIN} trainer.default_local_dir=/out/$(date +%s)",
        f"{TRAIN} trainer.default_local_dir=/models trainer.resume_mode=disable",
        f"{TRAIN} trainer.default_local_dir=/out trainer.save_freq=-1",
        f"rm -rf /out; {TRAIN} trainer.default_local_dir=/out",
        f"{SKYRL} trainer.ckpt_path=/out trainer.resume_mode=null",
        f"{SLIME} --save /out/$i --load /out/$i",
        f"{SLIME} --save /out --load /models/base_dist",
        SLIME,
    ],
)
def test_a_sweep_is_still_one(body):
    found = read(body)
    assert len(found.launches) == 3
    assert "shared-save-folder" not in [finding.code for finding in found.findings]


def test_a_retry_is_one_run():
    assert len(read(f"{SLIME.replace('$i', '1')} --save /out --load /out && break").launches) == 1


def test_a_default_folder_that_passes_share_is_a_warning():
    found = read(TRAIN)
    assert len(found.launches) == 3
    assert "shared-save-folder" in [finding.code for finding in found.findings]


def test_the_first_stages_of_a_sweep_are_a_sweep():
    body = f"M=/models/base; for s in a b; do {OWN}$s; M=/out/$i$s/hf; done"
    assert [launch.words[-1][-2:] for launch in read(body, line=3).launches] == ["1a", "2a", "3a"]


def test_the_refusal_has_a_way_on(imported, refused):
    body = VERL.replace("Qwen/Qwen3-4B", "$M").replace('"$@"', "trainer.default_local_dir=/out/$i")
    text = f"M=Qwen/Qwen3-4B\nfor i in 1 2; do\n{body}M=/out/$i/hf\ndone"
    message = refused(text)["message"]
    assert "--line 8 " in message
    assert "run.init_from" in message
    result = imported(text, "--line", "8")
    assert "leaves out 1 later stage." in messages(result, "later-stages-left-out")[0]
    assert (result["command"][1], job("experiment=train").run.model.path) == ("experiment=train", "Qwen/Qwen3-4B")
