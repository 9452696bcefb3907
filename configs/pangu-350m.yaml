# PanGu-alpha 350M. Point data.train and data.eval at rows of 1,025 ids, or at text and set data.tokenizer.
model:
  family: pangu
  vocab_size: 40000
  hidden_size: 1280
  num_layers: 16
  num_heads: 32
  ffn_hidden_size: 5120
  activation: fast_gelu
  dropout: 0.1
data:
  train: corpus/train
  eval: corpus/eval
  seq_length: 1024
  eod_id: 6
  eod_reset: true
train:
  steps: 200000
  batch_size: 4
  micro_batches: 4
  eval_every: 1000
  checkpoint_every: 1000
optimizer:
  lr: 1e-4
  end_lr: 1e-6
  schedule: cosine
  warmup_steps: 2000
  decay_steps: 200000
