"""The flags and rules of Megatron-Core, for every framework that trains with it."""
