# Several jobs of a sweep at once on this machine. joblib shares the cores out between them.
defaults:
  - joblib
  - _self_

n_jobs: 2
