# A small PanGu on WikiText-2, from random weights. Point data.train and data.eval at your copy.
model:
  family: pangu
  hidden_size: 128
  num_layers: 4
  num_heads: 4
data:
  train: wikitext-2/valid.txt
  eval: wikitext-2/test.txt
  tokenizer: bytes
  seq_length: 64
train:
  epochs: 1
  batch_size: 16
  micro_batches: 2
  eval_every: 0
  checkpoint_every: 200
optimizer:
  lr: 3e-3
  end_lr: 1e-4
  warmup_steps: 50
  decay_steps: 1100
