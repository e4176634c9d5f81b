data/mini-imagenet:
  data: {class_path: datamodules.MiniImageNet, val_episodes: 400}
  model: {network: {class_path: fewshot.Conv4, window: 3}, optimizer: muon, schedule: cosine}

part/mini-imagenet-supervised:
  data: {crop_size: 48, crop_shares: [0.3, 1.0], supervised_batch: 128}
  model: {average: true, dropout: 0.25}

# On validation classes, a longer or faster second stage only fits the 64 training classes more closely.
part/mini-imagenet-pretrained:
  bfloat16: true
  pretrain: mini-imagenet-simpleshot
  data: {train_ways: 10, train_shots: 5, train_queries: 5, tasks_per_step: 1}
  model: {network: {square_root: true}, lr: 0.0001, warmup: 0.1}
  trainer: {max_steps: 100, val_check_interval: 100}

part/mini-imagenet-any-ways:
  extends: [part/mini-imagenet-pretrained]
  data: {val_episodes: 50}
  model: {any_ways: true, normalisation: running, inner_steps: 2}

part/mini-imagenet-gradient:
  extends: [part/mini-imagenet-any-ways]
  model: {inner_lr: 0.001}

mini-imagenet-simpleshot:
  bfloat16: true
  extends: [part/mini-imagenet-supervised]
  model: {lr: 0.008, weight_decay: 0.05, warmup: 0.02}
  trainer: {max_steps: 24000, val_check_interval: 6000}
mini-imagenet-baselinepp:
  extends: [part/mini-imagenet-supervised]
  pretrain: mini-imagenet-simpleshot
  model: {network: {square_root: true}, lr: 0.001, warmup: 0.5, temperature: 0.05}
  trainer: {max_steps: 600, val_check_interval: 600}
mini-imagenet-protonet: {extends: [part/mini-imagenet-pretrained], model: {unit_length: true, temperature: 0.05}}
mini-imagenet-metabaseline: {extends: [part/mini-imagenet-pretrained], model: {scale: 40.0}}
mini-imagenet-feat: {extends: [part/mini-imagenet-pretrained], model: {temperature: 32.0}}
mini-imagenet-relation: {extends: [part/mini-imagenet-pretrained], model: {lr: 0.0003}}
mini-imagenet-matching: {extends: [part/mini-imagenet-pretrained], model: {temperature: 0.03}}
mini-imagenet-ridge: {extends: [part/mini-imagenet-pretrained], model: {regulariser: 100.0}}
mini-imagenet-logistic: {extends: [part/mini-imagenet-pretrained], model: {regulariser: 0.5}}
mini-imagenet-incontext:
  extends: [part/mini-imagenet-pretrained]
  data: {train_ways: 5}
  model: {heads: 2, lr: 0.001}
  trainer: {max_steps: 1000, val_check_interval: 1000}
mini-imagenet-maml: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-fomaml: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-metasgd: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-mamlpp: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-metacurvature: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-joint: {extends: [part/mini-imagenet-gradient]}
mini-imagenet-anil: {extends: [part/mini-imagenet-any-ways], model: {inner_steps: 5}}
mini-imagenet-lstm: {extends: [part/mini-imagenet-gradient], model: {hidden: 8, forget_bias: 9.0}}
mini-imagenet-reptile: {extends: [part/mini-imagenet-gradient], data: {train_shots: 10, train_queries: 0}}
mini-imagenet-protomaml:
  extends: [part/mini-imagenet-gradient]
  model: {temperature: 20.0, inner_steps: 1, inner_lr: 0.0001}
mini-imagenet-imaml:
  extends: [part/mini-imagenet-gradient]
  model: {inner_steps: 4, regulariser: 100.0, solver_steps: 2, head_scale: 5.0}
# A fixed head is of no use on a backbone that was trained without it, so this one starts from nothing.
mini-imagenet-boil:
  data: {train_queries: 5, tasks_per_step: 4, val_episodes: 200}
  model: {network: {window: 1}, inner_lr: 0.5, lr: 0.003, warmup: 0.02}
  trainer: {max_steps: 3000, val_check_interval: 1000}
