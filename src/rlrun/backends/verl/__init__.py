"""verl's `main_ppo`, in the keys of 0.9.1 or of 0.4.1."""
