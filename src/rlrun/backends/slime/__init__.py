"""slime: Megatron trains, SGLang generates, and Ray places both."""
