# rlrun's site file: what belongs to this machine or cluster, and not to an experiment.
# Remove the `# ` in front of the lines that you need. All of them are optional.
#
# These values beat config files and lose to the command line. No path here is part of a run's id, so an
# experiment has the same id on every site. A relative path starts from this file's folder, and
# ${oc.env:NAME} reads an environment variable. Keep secrets out: export them in your shell, and name them below.

# If this machine cannot reach the internet, models and data sets must be in the download cache before a launch.
# offline: true

# Where run folders go. On a cluster, every node must see it.
run:
  # root: /scratch/me/rlrun
  # secrets: [HF_TOKEN]

# Any `launcher.*` key, for each launcher.
launchers:
  slurm:
    # account: research
    # partition: batch
    # time: 4:00:00
    # memory: 500G
    # setup: [module load cuda]
    # sbatch: {exclusive: true}
  ray:
    # address: http://head:8265
    # token_file: ~/.ray/auth_token

# A command that asks for more than this needs --yes.
limits:
  # gpu_hours: 2000

# Any `wandb.*` key.
wandb:
  # entity: my-team

# Where each framework is installed.
backends:
  megatron:
    # python: /opt/megatron/bin/python
    # checkout: /opt/Megatron-LM
    variables:
      # NCCL_SOCKET_IFNAME: eth0
    # Installs side by side. The one that `backend.version` names beats the lines above.
    versions:
      # "0.21.0": {python: /opt/megatron-0.21/bin/python, checkout: /opt/Megatron-LM-0.21}
  verl:
    # python: /opt/verl/bin/python
    # Each env's files, in this framework's layout, under its `env.name`.
    data:
      # gsm8k: {train_data: /data/gsm8k/train.parquet, eval_data: /data/gsm8k/test.parquet}
  skyrl:
    # python: /opt/skyrl/bin/python
    # With an image for pyxis or Apptainer, `python` and `checkout` are paths inside it.
    # container: /images/skyrl.sqsh
    # mounts: [/scratch]
  slime:
    # python: /opt/slime-env/bin/python
    # checkout: /opt/slime

# Where each model lies, in each format, under its `model.name`.
models:
  nemotron5_56b:
    # megatron_checkpoint: /models/nemotron5_56b/megatron
    # tokenizer: /models/nemotron5_56b/tokenizer.json
  smollm2_135m:
    # path: /models/SmolLM2-135M-Instruct

# What presets read as ${site.NAME}. A dry run names those that it needs.
values:
  # megatron_checkout: /opt/Megatron-LM-for-slime
