role: leader
model:
  train_net:
    name: head
    inputs: &inputs [{name: hidden_states}, {name: input_ids}, {name: word_table}, {name: position_id}, {name: attention_mask}]
    outputs: [{name: output}]
  eval_net:
    inputs: *inputs
    outputs: [{name: log_probs}]
    gt: input_ids
opts:
  - type: Adam
    params: [{name: top_query_layer}]
    hyper_parameters: {learning_rate: 3e-3, loss_scale: 1024.0}
    grads:
      - {inputs: *inputs, output: {name: output}, sens: 1024.0}
grad_scalers:
  - {inputs: *inputs, output: {name: output}, sens: 1024.0}
