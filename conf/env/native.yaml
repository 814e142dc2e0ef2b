# A framework's own env, which you give in native keys: native.megatron.langrl-env-config=FILE.
name: native
