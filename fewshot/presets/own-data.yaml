# Starting points for users' data. No benchmark stands behind these values: tune them on validation.
data/folder:
  extends: [part/recipe]
  recipes: [model]
  data: {class_path: datamodules.ImageFolder, tasks_per_step: 4, val_episodes: 100}
  trainer: {max_steps: 1000, val_check_interval: 200}

# A user's classes may be few and small, so episodes keep the sizes that they are tested at.
folder-reptile: {data: {train_shots: 5, train_queries: 0}}
folder-simpleshot: {data: {supervised_batch: 32}}
folder-finetune: {data: {supervised_batch: 32}}
folder-baselinepp: {data: {supervised_batch: 32}}

data/table:
  data: {class_path: datamodules.Table, shots: 5, tasks_per_step: 8}
  model: {network: {class_path: fewshot.MLP, hidden: [64, 64]}, lr: 0.002, schedule: cosine}
  trainer: {max_steps: 1000, val_check_interval: 100, gradient_clip_val: 10.0}

part/table-gradient:
  model: {inner_lr: 0.03, inner_steps: 3}

table-maml: {extends: [part/table-gradient]}
table-fomaml: {extends: [part/table-gradient]}
table-joint: {extends: [part/table-gradient]}
table-anil: {extends: [part/table-gradient]}
table-metasgd: {extends: [part/table-gradient]}
table-mamlpp: {extends: [part/table-gradient]}
table-lstm: {extends: [part/table-gradient], model: {hidden: 8, forget_bias: 6.0}}
table-reptile: {model: {inner_lr: 0.03, inner_steps: 5, eval_inner_steps: 10, lr: 1.0, schedule: linear}}
table-protonet: {model: {temperature: 8.0}}
table-matching:
table-ridge:
table-mixed:
  data: {tasks_per_step: 16}
  model: {network: {hidden: [16], outputs: 4, activation: tanh}, lr: 0.05}
  trainer: {max_steps: 500, val_check_interval: 250}
table-mixedlogistic:
  data: {tasks_per_step: 16}
  model: {network: {hidden: [16], activation: tanh}, lr: 0.03}
  trainer: {max_steps: 500, val_check_interval: 250}
table-cavia: {model: {inner_lr: 0.3, inner_steps: 3}}
table-cnp: {model: {lr: 0.001, warmup: 0.05}}
table-tnp: {model: {layers: 2, lr: 0.001, warmup: 0.05}}
table-dkt: {model: {network: {hidden: [16], activation: tanh}, with_inputs: true, kernels: 4, lr: 0.02}}
table-logistic:
table-simpleshot: {data: {supervised_batch: 32}}
table-incontext: {model: {lr: 0.001, warmup: 0.05}}

data/text:
  data: {class_path: datamodules.Text, shots: 5, tasks_per_step: 8}
  model: {network: {class_path: fewshot.Adapter}, lr: 0.001, schedule: cosine}
  trainer: {max_steps: 500, val_check_interval: 50}

part/text-gradient:
  model: {any_ways: true, inner_lr: 0.01, inner_steps: 2}

text-maml: {extends: [part/text-gradient]}
text-fomaml: {extends: [part/text-gradient]}
text-anil: {extends: [part/text-gradient]}
text-metasgd: {extends: [part/text-gradient]}
text-mamlpp: {extends: [part/text-gradient]}
text-protomaml: {model: {inner_lr: 0.001, inner_steps: 2}}
text-lstm: {extends: [part/text-gradient], model: {hidden: 8, forget_bias: 6.0}}
text-joint: {extends: [part/text-gradient]}
text-reptile: {extends: [part/text-gradient], model: {lr: 0.1, schedule: linear}}
text-protonet: {model: {temperature: 32.0}}
text-mixedlogistic: {model: {lr: 0.005}}
text-matching:
text-metabaseline:
text-ridge: {model: {regulariser: 200.0}}
text-logistic: {model: {regulariser: 1.0}}
text-simpleshot: {data: {supervised_batch: 32}}
