data/mini-imagenet:
  data: {class_path: datamodules.MiniImageNet, val_episodes: 400}
  model: {network: {class_path: fewshot.Conv4}, lr: 0.002, schedule: cosine}
  trainer: {max_steps: 4000, val_check_interval: 1000}

part/mini-imagenet-metric:
  data: {train_ways: 10, train_shots: 5, train_queries: 5, tasks_per_step: 1}
  model: {warmup: 0.05, weight_decay: 0.05}

part/mini-imagenet-gradient:
  data: {train_queries: 4, tasks_per_step: 4, val_episodes: 100}
  model: {network: {filters: 32, head_std: 0.0}, inner_lr: 0.05, inner_steps: 1, eval_inner_steps: 3}

mini-imagenet-protonet:
  extends: [part/mini-imagenet-metric]
  data: {train_ways: 16, train_queries: 3, crop_size: 48}
  model: {temperature: 32.0, optimizer: muon, lr: 0.008, warmup: 0.02}
  trainer: {max_steps: 4500, val_check_interval: 1500}
mini-imagenet-matching:
  extends: [part/mini-imagenet-metric]
mini-imagenet-ridge:
  extends: [part/mini-imagenet-metric]
  model: {regulariser: 500.0}
mini-imagenet-logistic:
  extends: [part/mini-imagenet-metric]
  model: {regulariser: 1.0}
mini-imagenet-incontext:
  data: {train_queries: 4, tasks_per_step: 4}
  model: {network: {filters: 32}, lr: 0.001, warmup: 0.05, heads: 2}
mini-imagenet-simpleshot:
  data: {crop_size: 48}
  model: {network: {window: 3}, average: true, optimizer: muon, lr: 0.008, weight_decay: 0.05, warmup: 0.02}
  trainer: {max_steps: 7500, val_check_interval: 2500}
mini-imagenet-maml:
  extends: [part/mini-imagenet-gradient]
  data: {augment: false}
  model: {optimizer: muon, lr: 0.004}
  trainer: {max_steps: 3000, val_check_interval: 600}
mini-imagenet-fomaml:
  extends: [part/mini-imagenet-gradient]
mini-imagenet-metasgd:
  extends: [part/mini-imagenet-gradient]
  model: {eval_inner_steps: null}
mini-imagenet-mamlpp:
  extends: [part/mini-imagenet-gradient]
  model: {inner_steps: 2, eval_inner_steps: null}
mini-imagenet-anil:
  extends: [part/mini-imagenet-gradient]
mini-imagenet-joint:
  extends: [part/mini-imagenet-gradient]
  model: {eval_inner_steps: 10, inner_lr: 0.01}
  trainer: {max_steps: 500}
mini-imagenet-lstm:
  extends: [part/mini-imagenet-gradient]
  data: {val_episodes: 60}
  model: {optimizer: muon, lr: 0.004, inner_steps: 2, eval_inner_steps: null, hidden: 8, forget_bias: 6.0}
  trainer: {max_steps: 600, val_check_interval: 200}
mini-imagenet-reptile:
  data: {train_shots: 32, train_queries: 0, tasks_per_step: 1, val_episodes: 80, augment: false}
  model:
    network: {filters: 32, head_std: 0.0}
    # With SGD inside, the features end up worse than random ones.
    inner_optimizer: adam
    inner_lr: 0.001
    inner_steps: 16
    inner_batch: 10
    lr: 0.5
    schedule: linear
  trainer: {max_steps: 2200, val_check_interval: 440}
