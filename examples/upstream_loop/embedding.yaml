role: follower
model:
  train_net:
    name: embedding
    inputs: &inputs [{name: input_ids}, {name: position_id}, {name: attention_mask}]
    outputs: [{name: embedding_table}, {name: word_table}, {name: position_id}, {name: attention_mask}]
  eval_net:
    inputs: *inputs
    outputs: [{name: embedding_table}]
opts:
  - type: Adam
    params: [{name: word_embedding}, {name: position_embedding}]
    hyper_parameters: {learning_rate: 3e-3, loss_scale: 1024.0}
    grads:
      - {inputs: *inputs, output: {name: embedding_table}, sens: hidden_states}
      - {inputs: *inputs, output: {name: word_table}, sens: word_table}
