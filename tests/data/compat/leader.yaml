role: leader
model:
  train_net:
    name: leader
    inputs: &inputs [{name: features, compress_type: min_max, bit_num: 8}, {name: side}, {name: own}, {name: label}]
    outputs: [{name: scores}, {name: loss}]
  eval_net:
    inputs: *inputs
    outputs: [{name: scores}, {name: loss}]
    gt: label
opts:
  - type: Adam
    params: [{name: wide}]
    hyper_parameters: {learning_rate: 0.02, loss_scale: 128.0}
    grads: [{inputs: *inputs, output: {name: loss}, sens: 128.0}]
  - type: Momentum
    params: [{name: deep}]
    hyper_parameters: {learning_rate: 0.05, momentum: 0.9}
    grads: [{inputs: *inputs, output: {name: loss}}]
grad_scalers:
  - {inputs: [{name: features}, {name: side}], output: {name: loss}, sens: 128.0}
