data/navigation:
  data: {class_path: datamodules.Navigation, tasks_per_step: 32, val_episodes: 100}
  trainer: {max_steps: 450, val_check_interval: 90, log_every_n_steps: 10, gradient_clip_val: 1.0}

part/navigation-maml:
  model: &navigating
    class_path: fewshot.PolicyMAML
    network: {class_path: fewshot.Policy, hidden: [64], deviation: 0.7, least_deviation: 0.12}
    inner_steps: 2
    eval_inner_steps: 3
    inner_lr: 0.26
    inner_decay: 0.42
    gae_lambda: 0.7
    learn_rates: true
    lr: 0.01
    schedule: cosine

navigation-maml: {extends: [part/navigation-maml]}
navigation-fomaml:
  model: {<<: *navigating, class_path: fewshot.PolicyFOMAML, inner_lr: 0.07, inner_decay: 0.5, learn_rates: false, lr: 0.001}
  trainer: {max_steps: 180, val_check_interval: 30}
navigation-reptile:
  model: {<<: *navigating, class_path: fewshot.PolicyReptile, inner_steps: 3, learn_rates: false, lr: 0.5}
  trainer: {max_steps: 90, val_check_interval: 30}
navigation-joint:
  model: {<<: *navigating, class_path: fewshot.PolicyJoint, inner_lr: 0.07, inner_decay: 0.5, learn_rates: false, lr: 0.003}
  trainer: {max_steps: 180, val_check_interval: 30}

part/tabular-rl2:
  data: {tasks_per_step: 128, epochs: 2, val_episodes: 2000, test_episodes: 10000}
  model: {network: {class_path: fewshot.TabularRecurrent}, lr: 0.01, schedule: cosine, warmup: 0.02}
  trainer: {max_steps: 500, val_check_interval: 100, log_every_n_steps: 20, gradient_clip_val: 1.0}

data/bandit:
  data: {class_path: datamodules.Bandits}

bandit-rl2: {extends: [part/tabular-rl2], model: {gae_lambda: 0.95}}

data/mdp:
  data: {class_path: datamodules.RandomMDP}

mdp-rl2: {extends: [part/tabular-rl2]}

data/cartpole:
  data: {class_path: datamodules.CartPole, tasks_per_step: 10, epochs: 3, val_episodes: 30, test_episodes: 200}
  trainer: {max_steps: 300, val_check_interval: 100, log_every_n_steps: 10, gradient_clip_val: 1.0}

cartpole-maml:
  model: &balancing
    class_path: fewshot.PolicyMAML
    network: {class_path: fewshot.Policy}
    inner_lr: 0.5
    eval_inner_steps: 2
    lr: 0.01
    schedule: cosine
cartpole-joint:
  model: {<<: *balancing, class_path: fewshot.PolicyJoint, lr: 0.003}
cartpole-rl2:
  data: {rollouts: 2, tasks_per_step: 32}
  model: {network: {class_path: fewshot.Recurrent, hidden: 32}, lr: 0.005, schedule: cosine, value_weight: 0.005}
  trainer: {max_steps: 600}
