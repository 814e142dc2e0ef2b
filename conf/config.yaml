# Later files beat earlier ones, and may choose an earlier group's option with `override`.
# Keys that no file sets have the defaults of src/rlrun/config/schema.
# `sweep=` is not listed: its file stands for overrides, and so beats all of these.
defaults:
  - _self_
  - launcher: local
  - backend: embedded
  - hardware: cpu
  - env: pick
  - model: smollm2_135m
  - optional model_env: ${model}_${env}
  - optional model_hardware: ${model}_${hardware}
  - algorithm: grpo
  - experiment: null
