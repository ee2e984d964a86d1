defaults:
  - task: translation
  - model: transformer
  - criterion: label_smoothed_cross_entropy
  - optimizer: muon
  - lr_scheduler: inverse_sqrt
  - _self_

common: {user_dir: fairseq_ext, log_format: simple}
task: {eval_bleu: false}
model:
  encoder: {layers: 1, embed_dim: 16, ffn_embed_dim: 32, attention_heads: 2}
  decoder: {layers: 1, embed_dim: 16, ffn_embed_dim: 32, attention_heads: 2}
  dropout: 0
dataset: {batch_size: 50, num_workers: 0, validate_interval: 1000}
optimization: {lr: [0.02], clip_norm: 1}
lr_scheduler: {warmup_updates: 30}
checkpoint: {save_interval: 1000, no_epoch_checkpoints: true}
