"""Every look at the machine that planning takes. Each answer is cached, so a sweep asks once."""
