data/pixels:
  data: {class_path: datamodules.Pixels, tasks_per_step: 2, val_episodes: 100}
  model: {network: {class_path: fewshot.SIREN}, lr: 0.0002, warmup: 0.02, schedule: cosine}
  trainer: {max_steps: 2500, val_check_interval: 2500}

pixels-maml:
  model: {inner_steps: 3, inner_lr: 0.01}
