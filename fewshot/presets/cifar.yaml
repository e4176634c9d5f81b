# Equal terms: one network, one augmentation, and 8,333 steps of 120 images, which is one million.
part/cifar:
  data: {val_episodes: 200}
  model:
    network: {class_path: fewshot.Conv4, filters: 32}
    optimizer: muon
    lr: 0.005
    weight_decay: 0.05
    warmup: 0.02
    schedule: cosine
  trainer: {max_steps: 8333, val_check_interval: 2778}

data/cifarfs: {extends: [part/cifar], data: {class_path: datamodules.CIFARFS}}

part/cifar-gradient:
  data: {train_queries: 5, tasks_per_step: 4}
  model: {inner_steps: 2, eval_inner_steps: 5, inner_lr: 0.1}

part/cifar-metric:
  data: {train_ways: 20, train_queries: 5, tasks_per_step: 1}

cifarfs-maml: {extends: [part/cifar-gradient]}
cifarfs-protonet: {extends: [part/cifar-metric], model: {temperature: 64.0}}
