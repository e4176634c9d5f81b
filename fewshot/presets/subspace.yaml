data/subspace:
  data: {class_path: datamodules.Subspace, train_queries: 5, tasks_per_step: 8}
  model: {network: {class_path: fewshot.MLP, hidden: [64]}, lr: 0.003, schedule: cosine}
  trainer: {max_steps: 1000, val_check_interval: 250}

subspace-maml: {model: {inner_steps: 3, inner_lr: 0.1}}
subspace-protonet: {model: {temperature: 8.0}}
subspace-matching:
subspace-ridge:
subspace-logistic:
  about: "Logistic regression on raw inputs; only λ is learned"
  data: {tasks_per_step: 2, shots: 5}
  model: {network: null, lr: 0.1}
  trainer: {max_steps: 200, val_check_interval: 100}
