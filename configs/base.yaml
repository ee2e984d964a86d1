# What every experiment starts from. An experiment is a short file beside this one, or in any
# directory given as --config-dir, that begins with `defaults: [base, _self_]`.
#
# Keys are fairseq's flags, with underscores, under the section that owns them. To see them all:
#   fairseq-hydra-train --config-name transformer --cfg job

defaults:
  - _self_
  # Each line picks a file from the directory of that name, or a name registered with fairseq.
  # Pick another on the command line: `model=transformer_iwslt_de_en lr_scheduler=cosine`.
  - task: translation
  - model: transformer_small
  - criterion: label_smoothed_cross_entropy
  - optimizer: adam
  - lr_scheduler: inverse_sqrt
  - optimization: standard

common:
  user_dir: fairseq_ext
  seed: 1
  # A progress bar on a terminal, and short lines in a file. For fairseq's log, set `simple`, `json`
  # or `tqdm`. train.log always has it.
  log_format: null
  log_interval: 100  # updates between lines

dataset:
  # Validation keeps no gradients, and its search is much faster in large batches.
  max_tokens_valid: 4096
  batch_size_valid: 512

checkpoint:
  # Holds the checkpoints, train.log and train.yaml. The same command resumes from it, and each
  # job of a --multirun gets a directory inside it.
  save_dir: runs/${hydra:job.config_name}
  best_checkpoint_metric: bleu  # what selects checkpoint_best.pt; or `loss`, not maximised
  maximize_best_checkpoint_metric: true
  keep_last_epochs: 5  # enough to average
  patience: -1  # stop after this many validations without a better score; -1 never stops
