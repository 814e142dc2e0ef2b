"""The real verl 0.9.1 trains on a user's data and reward, on a CPU, in rlrun's own Ray on the SLURM rig's nodes."""

import contextlib
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

import psutil
import pytest

from rlrun.runtime.metrics import read_rows
from tests.helpers import RIGS, ROOT, require_rig, typed, wait_until, write
from tests.launch.cluster import RLRUN, own_processes, release, variables

RIG = ROOT / ".rigs" / "verl-train"
PROMPTS, GROUP, HELD_OUT = 4, 4, 2
METRICS = {"step", "reward", "entropy", "clip_fraction", "response_tokens", "loss", "grad_norm", "lr"}
ON_A_CPU = {
    "trainer.device": "cpu",
    "actor_rollout_ref.actor.strategy": "fsdp2",
    "actor_rollout_ref.model.use_remove_padding": "false",
    "actor_rollout_ref.model.override_config.attn_implementation": "eager",
    "actor_rollout_ref.rollout.agent.num_workers": 1,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "reward.num_workers": 1,
    "data.dataloader_num_workers": 0,
}
REWARD = """
    import json, os, time

    def score(response, answer, row):
        # The trial at launch comes before Ray, and is not recorded.
        root, rollout = "RAY_ADDRESS" in os.environ and os.environ["ROOT"], int(row["rollout"])
        while root and os.environ.get("HOLD_AT") == str(rollout) and not os.path.exists(f"{root}/release"):
            time.sleep(0.05)
        value = None if row["note"] == "broken" else response.split().count(answer) / 8
        if root:
            with open(f"{root}/calls-{os.getpid()}-{os.uname().nodename}.jsonl", "a") as calls:
                print(json.dumps([rollout, value]), file=calls)
        return {"score": value + 0, "words": len(response.split())}
"""


def write_model(folder):
    """Two random layers, and sixteen words."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = ["<pad>", "<eos>", "<unk>", "user", "assistant", "say", *"0123456789"]
    splitter = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}assistant "
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(words), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**shape, **tokens, tie_word_embeddings=True)).save_pretrained(folder)


def write_problems(name, rollouts, broken=None):
    """Each row names the rollout that should draw it. The held-out ones name 0."""
    rows = [f"say {at % 10},7,{step},{'broken' if at == broken else 'fine'}" for at, step in enumerate(rollouts)]
    write(name, "\n".join(["Question,Answer,rollout,note", *rows]))


@pytest.fixture
def experiment(slurm, quiet_ray, monkeypatch):
    require_rig((RIG / ".installed").exists(), "verl's trainer is not installed: run `make rigs`")
    # A killed Ray leaves its folder, and pytest's own has too long a path for Ray's sockets.
    ray_folder = tempfile.mkdtemp(prefix="r")
    monkeypatch.setenv("RAY_TMPDIR", ray_folder)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each of Ray's actors would compile verl again.
    write_model("weights")
    write("reward.py", REWARD)
    write_problems("problems.csv", [step for step in range(1, 17) for _ in range(PROMPTS)], broken=PROMPTS)
    write_problems("held_out.csv", [0] * HELD_OUT)
    yield [
        *("backend=verl", "model=hf", "model.path=weights", "model.lora.rank=0", "optim.lr=1e-2", "env=custom"),
        *("env.train_data=problems.csv", "env.eval_data=held_out.csv", "env.reward=reward.py:score"),
        *("env.shuffle=false", "env.reward_timeout=900", "env.failed_reward=-1", "env.reward_workers=2"),
        *(f"algorithm.prompts_per_step={PROMPTS}", f"algorithm.group_size={GROUP}", "algorithm.minibatches=2"),
        *("rollout.max_prompt_tokens=16", "rollout.max_response_tokens=8", "hardware.gpus_per_node=1"),
        "launcher.ray_start=['--include-dashboard=false','--object-store-memory=200000000']",
        typed("backend.python", str(RIG / "bin" / "python")),
        *variables(PYTHONPATH=RIGS / "verl_cpu", VERL_USE_EXTERNAL_MODULES="verl_cpu", VERL_PLATFORM="cpu"),
        *variables(VERL_ENGINE_DEVICE="cuda", TQ_NUM_THREADS=1, TORCHDYNAMO_DISABLE=1, HF_HUB_OFFLINE=1),
        *variables(ROOT=Path.cwd()),
        *(f"native.verl.{name}={value}" for name, value in ON_A_CPU.items()),
    ]
    shutil.rmtree(ray_folder, ignore_errors=True)


def take_scores():
    """What the reward has given since the last call, by rollout; a failure counts as env.failed_reward."""
    scores = {}
    for file in Path().glob("calls-*.jsonl"):
        for rollout, value in map(json.loads, file.read_text().splitlines()):
            scores.setdefault(rollout, []).append(-1 if value is None else value)
        file.unlink()
    return scores


def assert_rewards_are(rows, scores):
    steps = [row["step"] for row in rows[1:]]
    assert [len(scores[step]) for step in steps] == [PROMPTS * GROUP] * len(steps)
    assert [row["reward"] for row in rows[1:]] == [fmean(scores[step]) for step in steps]


def exported(slurm, run, folder):
    result = slurm.rlrun("export", run, folder)
    assert result.status == 0, result.out + result.err
    return folder


def distances(one, other):
    """How far apart each weight of two models is, as transformers loads them."""
    import torch
    from transformers import AutoModelForCausalLM

    ours, theirs = (AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (one, other))
    pairs = zip(ours.parameters(), theirs.parameters(), strict=True)
    return torch.cat([(a - b).detach().abs().flatten() for a, b in pairs])


def greedy_answer(folder, question):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], return_tensors="pt")["input_ids"]
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.shape[1] :]).split()


def test_a_killed_run_resumes_with_its_history_whole_and_is_exported(slurm, experiment, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    command = ["train", *experiment, "run.steps=4", "run.save_every=2", "run.eval_every=2", *variables(HOLD_AT=4)]
    train = subprocess.Popen(slurm.on("n1", *RLRUN, *command))

    def folders_at_step_3():
        assert train.poll() is None
        return [folder for folder in Path("outputs").glob("*") if len(read_rows(folder)) == 4]

    (folder,) = wait_until(folders_at_step_3, 900, every=0.5)
    doomed = own_processes()
    for end in (psutil.Process.suspend, psutil.Process.kill):  # As when the machine is lost: nothing cleans up.
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                end(process)
    train.wait()
    before, first_scores = read_rows(folder), take_scores()
    assert_rewards_are(before, first_scores)
    assert before[0]["eval_reward"] + before[2]["eval_reward"] == sum(first_scores[0]) / HELD_OUT

    release(".")
    resumed = slurm.rlrun(*command, host="n1")
    assert resumed.status == 0, resumed.out + resumed.err
    rows, scores = read_rows(folder), take_scores()
    assert ([row["step"] for row in rows], rows[:3], sorted(scores)) == ([0, 1, 2, 3, 4], before[:3], [0, 3, 4])
    assert_rewards_are(rows, first_scores | scores)
    assert rows[4].keys() == METRICS | {"eval_reward", "reward_failures"}
    assert [row.get("reward_failures") for row in (rows[0], *rows[2:])] == [None, GROUP, GROUP, GROUP]
    assert "resumed after step 2" in resumed.out
    assert f"failed on {GROUP} samples" in resumed.out
    assert own_processes() == []

    # Eight updates of Adam move a weight by about 8 x the rate at most.
    moved = distances(exported(slurm, folder.name, "model"), "weights")
    assert 0.005 < moved.median() < moved.max() < 0.12


@pytest.mark.slow
def test_a_run_on_two_nodes_learns_and_is_extended_exported_branched_and_evaluated(slurm, experiment):
    def trained(*overrides):
        (run,) = slurm.submit(*experiment, "launcher=slurm", *overrides)
        slurm.drain(1500)
        assert [entry["state"] for entry in slurm.status(run["id"])] == ["done"], slurm.rlrun("logs", run["id"]).out
        return Path(run["dir"])

    parent = ("hardware.nodes=2", "algorithm.kl_beta=0.001", "run.eval_every=8", "run.save_every=4")
    folder = trained(*parent, "run.steps=12")
    before = read_rows(folder)
    assert trained(*parent, "run.steps=16") == folder
    rows = read_rows(folder)
    assert ([row["step"] for row in rows], rows[1:12]) == (list(range(17)), before[1:12])
    assert_rewards_are(rows, take_scores())  # No rollout was drawn twice.
    # One word in sixteen is right by chance.
    assert rows[1]["reward"] < 0.2 < 0.6 < min(rows[-1]["reward"], rows[-1]["eval_reward"])
    assert rows[-1]["kl"] > rows[1]["kl"]
    assert len(list(folder.glob("checkpoints/global_step_16/actor/model_world_size_2_rank_*.pt"))) == 2
    # verl would have kept step 8, which it saved before it last started.
    assert {path.parent.name for path in folder.glob("checkpoints/*/actor")} == {"global_step_12", "global_step_16"}

    model = exported(slurm, folder.name, "model")
    score = fmean(greedy_answer(model, f"say {at}").count("7") / 8 for at in range(HELD_OUT))
    assert score == rows[-1]["eval_reward"]

    # A new Adam's first update moves each weight by the rate. The bonus gives a gradient where all rewards are equal.
    branch = ("optim.lr=0.05", "algorithm.minibatches=1", "algorithm.entropy_bonus=1", "run.eval_every=null")
    child = trained(f"run.init_from={folder.name}@16", *branch, "run.steps=1")
    assert [row["lr"] for row in read_rows(child)] == [0.05]
    assert distances(exported(slurm, child.name, "branch"), model).median() == pytest.approx(0.05, rel=0.05)

    evaluation = trained(f"run.init_from={folder.name}", "run.steps=0")
    assert [(row["step"], row["eval_reward"]) for row in read_rows(evaluation)] == [(0, score)]
    assert not list(evaluation.glob("checkpoints/global_step_*"))
    assert own_processes() == []
