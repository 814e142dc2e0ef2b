# @package _global_
# SkyRL: main_base. backend.version=0.3.1 is its predecessor, skyrl-train. An install gives its own version.
backend:
  name: skyrl
  version: "0.4.0"

model:
  recompute: true  # As SkyRL does by default.
