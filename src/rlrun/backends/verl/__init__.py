"""verl's `main_ppo`."""
