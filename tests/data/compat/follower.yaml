role: follower
model:
  train_net:
    name: follower
    inputs: &inputs [{name: x}]
    outputs: &outputs [{name: features, compress_type: min_max, bit_num: 8}, {name: side}]
  eval_net: {inputs: *inputs, outputs: *outputs}
opts:
  - type: SGD
    hyper_parameters: {learning_rate: 0.1, loss_scale: 128.0}
    grads:
      - {inputs: *inputs, output: {name: features}, sens: loss}
      - {inputs: *inputs, output: {name: side}, sens: loss}
