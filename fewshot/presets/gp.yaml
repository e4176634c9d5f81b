data/gp:
  data: {class_path: datamodules.GaussianProcess, test_episodes: 3000}
  model: {objective: gaussian, warmup: 0.02, schedule: linear}
  trainer: {max_steps: 5000, val_check_interval: 2500, gradient_clip_val: 1.0}

# Sines of the input let attention find a point's neighbours from the first step.
part/sines:
  model: {network: {class_path: fewshot.SIREN, hidden: [64], omega: 6.0}}

gp-tnp:
  extends: [part/sines]
  model: {optimizer: muon-all, lr: 0.002}
  trainer: {max_steps: 20000, val_check_interval: 5000}
gp-cnp:
  extends: [part/sines]
  model: {optimizer: muon-all, lr: 0.004}
  trainer: {max_steps: 15000, val_check_interval: 5000}
gp-dkt:
  model: {network: {class_path: fewshot.MLP, hidden: [16], activation: tanh}, with_inputs: true, kernels: 16, lr: 0.03}
  trainer: {max_steps: 1000, val_check_interval: 500}
gp-maml:
  extends: [part/sines]
  model: {network: {hidden: [64, 64]}, inner_steps: 3, inner_lr: 0.02, lr: 0.001}
