# The job that runs when no file is given. With no data.train, the text is Python's own help topics.
seed: 0
model:
  family: pangu
  hidden_size: 64
  num_layers: 3
  num_heads: 4
data:
  tokenizer: bytes
  seq_length: 32
train:
  steps: 400
  batch_size: 16
  eval_every: 100
  checkpoint_every: 100
optimizer:
  lr: 3e-3
  warmup_steps: 20
