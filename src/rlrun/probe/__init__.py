"""Every query of this machine that planning makes. Each answer is cached, so a sweep asks once."""
