# The Slurm launcher's code path in local processes, to try a sweep before submitting it.
defaults:
  - submitit_local
  - _self_

timeout_min: 720
