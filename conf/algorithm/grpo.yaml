# GRPO: group-normalised advantages and a clamped ratio, at the model's and the env's settings.
#
# An algorithm's file beats the model and the env, so this one sets nothing else.
name: grpo
