data/gp:
  data: {class_path: datamodules.GaussianProcess, test_episodes: 3000}
  model: {network: {class_path: fewshot.SIREN, hidden: [64], omega: 6.0}, objective: gaussian, warmup: 0.02, schedule: linear}
  trainer: {max_steps: 10000, val_check_interval: 5000, gradient_clip_val: 1.0}

gp-tnp:
  model: {optimizer: muon-all, lr: 0.002}
gp-cnp:
  model: {optimizer: muon-all, lr: 0.002}
gp-dkt:
  model: {network: {class_path: fewshot.MLP, hidden: [16], activation: tanh}, with_inputs: true, kernels: 16, lr: 0.03}
  trainer: {max_steps: 1000, val_check_interval: 500}
gp-maml:
  model: {network: {hidden: [64, 64]}, inner_steps: 3, inner_lr: 0.001, lr: 0.001}
