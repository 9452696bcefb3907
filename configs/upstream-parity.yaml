# An overlay that selects MindSpore Federated's update rule. Give it after the job:
#   splitfl launch -c configs/pangu-350m.yaml -c configs/upstream-parity.yaml
# The peak rate, the end rate and the warm-up stay the job's.
optimizer:
  type: adamw
  schedule: cosine
  decay_steps: 200000     # whatever upstream's --decay_steps says
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  decay_final_norm: true  # upstream goes by name, and this norm's name lacks "layernorm"
  bias_correction: false
  clip_norm: 1.0
  clip_scope: party
