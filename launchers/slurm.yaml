# A SLURM job, or an array for a sweep. `train` submits it and returns.
name: slurm
max_parallel: 16
retries: 3
