data/navigation:
  data: {class_path: datamodules.Navigation, val_episodes: 60, test_episodes: 1000}
  trainer: {max_steps: 400, val_check_interval: 100, log_every_n_steps: 10, gradient_clip_val: 1.0}

navigation-maml:
  model:
    class_path: fewshot.PolicyMAML
    network: {class_path: fewshot.Policy}
    inner_steps: 2
    eval_inner_steps: 3
    inner_lr: 0.3
    inner_decay: 0.5
    lr: 0.005
    schedule: cosine

part/tabular-rl2:
  data: {tasks_per_step: 128, epochs: 2, val_episodes: 2000, test_episodes: 10000}
  model: {network: {class_path: fewshot.TabularRecurrent}, lr: 0.01, schedule: cosine, warmup: 0.02}
  trainer: {max_steps: 1000, val_check_interval: 200, log_every_n_steps: 20, gradient_clip_val: 1.0}

data/bandit:
  data: {class_path: datamodules.Bandits}

bandit-rl2:
  extends: [part/tabular-rl2]

data/mdp:
  data: {class_path: datamodules.RandomMDP}

mdp-rl2:
  extends: [part/tabular-rl2]
