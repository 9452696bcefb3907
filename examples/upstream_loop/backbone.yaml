role: follower
model:
  train_net:
    name: backbone
    inputs: &inputs [{name: embedding_table}, {name: word_table}, {name: position_id}, {name: attention_mask}]
    outputs: [{name: hidden_states}, {name: word_table}, {name: position_id}, {name: attention_mask}]
  eval_net:
    inputs: *inputs
    outputs: [{name: hidden_states}]
opts:
  - type: Adam
    params: [{name: backbone}]
    hyper_parameters: {learning_rate: 3e-3, loss_scale: 1024.0}
    grads:
      - {inputs: *inputs, output: {name: hidden_states}, sens: output}
grad_scalers:
  - {inputs: *inputs, output: {name: hidden_states}, sens: output}
  - {inputs: *inputs, output: {name: word_table}, sens: output}
