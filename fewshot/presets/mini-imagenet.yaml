data/mini-imagenet:
  data: {class_path: datamodules.MiniImageNet, val_episodes: 400}
  model: {network: {class_path: fewshot.Conv4, window: 3}, optimizer: muon, schedule: cosine}

mini-imagenet-simpleshot:
  data: {crop_size: 48, crop_shares: [0.3, 1.0], supervised_batch: 128}
  model: {average: true, dropout: 0.25, lr: 0.008, weight_decay: 0.05, warmup: 0.02}
  trainer: {max_steps: 24000, val_check_interval: 6000}

part/mini-imagenet-pretrained:
  pretrain: mini-imagenet-simpleshot
  data: {train_ways: 10, train_shots: 5, train_queries: 5, tasks_per_step: 1}
  model: {network: {square_root: true}, lr: 0.0003, warmup: 0.1}
  trainer: {max_steps: 200, val_check_interval: 200}

part/mini-imagenet-gradient:
  extends: [part/mini-imagenet-pretrained]
  data: {val_episodes: 100}
  model: {any_ways: true, normalisation: running, inner_steps: 2, inner_lr: 0.001}

mini-imagenet-protonet: {extends: [part/mini-imagenet-pretrained]}
mini-imagenet-matching: {extends: [part/mini-imagenet-pretrained]}
mini-imagenet-ridge: {extends: [part/mini-imagenet-pretrained]}
mini-imagenet-logistic: {extends: [part/mini-imagenet-pretrained]}
mini-imagenet-incontext:
  extends: [part/mini-imagenet-pretrained]
  data: {train_ways: 5}
  model: {heads: 2}
mini-imagenet-maml: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-fomaml: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-metasgd: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-mamlpp: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-anil: {extends: [part/mini-imagenet-pretrained], model: {any_ways: true, normalisation: running, inner_steps: 5}}
mini-imagenet-joint: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-lstm:
  extends: [part/mini-imagenet-gradient]
  model: {hidden: 8, forget_bias: 9.0}
mini-imagenet-reptile:
  extends: [part/mini-imagenet-gradient]
  data: {train_shots: 10, train_queries: 0}
