# One Slurm job with one GPU for each job of a sweep. Set hydra.launcher.partition as needed.
defaults:
  - submitit_slurm
  - _self_

gpus_per_node: 1
cpus_per_task: 4
mem_gb: 16
timeout_min: 720
max_num_timeout: 10  # a job that runs out of time is queued again, and resumes
