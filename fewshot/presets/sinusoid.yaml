data/sinusoid:
  data: {class_path: datamodules.Sinusoid, shots: 10, queries: 100, train_queries: 10, tasks_per_step: 25}
  model: {network: {class_path: fewshot.MLP, hidden: [40, 40]}, lr: 0.005, schedule: cosine}
  trainer: {max_steps: 5000, val_check_interval: 1000, gradient_clip_val: 10.0}

sinusoid-maml:
  model: {inner_steps: 1, eval_inner_steps: 5, inner_lr: 0.01}
  trainer: {max_steps: 20000, val_check_interval: 2500}
sinusoid-fomaml:
  model: {inner_steps: 3, eval_inner_steps: 10, inner_lr: 0.005}
sinusoid-reptile:
  data: {tasks_per_step: 10, train_shots: 50}
  model: {inner_steps: 5, inner_batch: 10, eval_inner_steps: 32, inner_lr: 0.01, lr: 1.0, schedule: linear}
sinusoid-joint:
  model: {inner_steps: 10, inner_lr: 0.02}
sinusoid-metasgd:
  model: {inner_lr: 0.01, lr: 0.003}
sinusoid-anil:
  model: {inner_steps: 5, inner_lr: 0.02}
sinusoid-mamlpp:
  model: {inner_steps: 3, inner_lr: 0.01, lr: 0.003}
sinusoid-lstm:
  data: {tasks_per_step: 8}
  model: {inner_steps: 5, inner_lr: 0.005, forget_bias: 7.0, hidden: 8}
  trainer: {max_steps: 2000}
sinusoid-ridge:
  model: {regulariser: 0.1}
sinusoid-incontext:
  model: {lr: 0.002, warmup: 0.05}
