# Fitting: every pixel is given, and three steps fit them.
data/pixels:
  data: {class_path: datamodules.Pixels, tasks_per_step: 2, val_episodes: 100}
  trainer: {max_steps: 3000, val_check_interval: 1000, gradient_clip_val: 1.0}

part/field:
  model: {network: {class_path: fewshot.SIREN}, inner_steps: 3, inner_lr: 0.01, lr: 0.0005, warmup: 0.02, schedule: linear}

part/learned-rates:
  about: MAML with a learned rate for each weight and step
  model: {class_path: fewshot.LearnedRateMAML, per_weight: true}

pixels-maml:
  extends: [part/learned-rates, part/field]
  trainer: {max_steps: 12000, val_check_interval: 3000}
pixels-anil: {extends: [part/field], model: {inner_lr: 0.3}}
pixels-reptile:
  extends: [part/field]
  data: {train_queries: 0}
  model: {inner_optimizer: adam, inner_lr: 0.0005, lr: 1.0}
  trainer: {gradient_clip_val: null}
pixels-joint: {extends: [part/field], data: {train_queries: 0}}

# Completion: 100 pixels are given, and the rest are scored.
data/completion:
  data: {class_path: datamodules.Pixels, shots: 100, train_queries: 100, tasks_per_step: 8, val_episodes: 100}
  trainer: {max_steps: 3000, val_check_interval: 1000, gradient_clip_val: 1.0}

part/smooth-field:
  model: {network: {class_path: fewshot.SIREN, omega: 10.0}, inner_steps: 3, lr: 0.001, warmup: 0.02, schedule: linear}

part/process:
  model:
    network: {class_path: fewshot.SIREN, hidden: [64], omega: 10.0}
    monitor: psnr
    optimizer: muon-all
    lr: 0.002
    warmup: 0.02
    schedule: linear

completion-maml: {extends: [part/learned-rates, part/smooth-field], model: {inner_lr: 0.03}}
completion-cavia: {extends: [part/smooth-field], model: {context: 128, shifted: [body.*.bias], inner_lr: 0.3}}
completion-cnp: {extends: [part/process]}
completion-tnp: {extends: [part/process], model: {layers: 2}}
completion-dkt:
  model: {network: {class_path: fewshot.MLP, hidden: [16], activation: tanh}, with_inputs: true, kernels: 4, monitor: psnr, lr: 0.03, schedule: linear}
  trainer: {max_steps: 300, val_check_interval: 100}
