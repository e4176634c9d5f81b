data/omniglot:
  data: {class_path: datamodules.Omniglot}
  model: {network: {class_path: fewshot.Conv4}, lr: 0.003, schedule: cosine}
  trainer: {max_steps: 1000, val_check_interval: 500}

part/omniglot-metric:
  data: {train_ways: 60, train_queries: 2, tasks_per_step: 1}
  model: {lr: 0.008, warmup: 0.02}

part/omniglot-gradient:
  data: {train_queries: 3, tasks_per_step: 8, val_episodes: 100}
  model: {network: {strided: true, head_std: 0.0}, inner_lr: 0.4, inner_steps: 1, eval_inner_steps: 3}

part/omniglot-any-ways:
  data: {train_ways: 40, train_queries: 2, tasks_per_step: 4, augment: true, val_episodes: 300}
  model:
    any_ways: true
    normalisation: running
    inner_steps: 2
    inner_lr: 0.02
    optimizer: muon
    lr: 0.008
    warmup: 0.02
    weight_decay: 0.05

part/omniglot-short:
  extends: [part/omniglot-any-ways]
  model: {network: {round_up: true}}
  trainer: {max_steps: 1000}

part/omniglot-embedding:
  extends: [part/omniglot-metric]
  data: {augment: true}
  model: {optimizer: muon}
  trainer: {max_steps: 2000}

part/omniglot-muon:
  model: {optimizer: muon, lr: 0.005}

omniglot-protonet:
  bfloat16: true
  extends: [part/omniglot-metric]
  data: {augment: true, val_episodes: 1000}
  model: {network: {round_up: true}, temperature: 32.0, optimizer: muon, weight_decay: 0.1}
  trainer: {max_steps: 20000, val_check_interval: 5000}
omniglot-matching:
  extends: [part/omniglot-metric]
  data: {augment: true}
  model: {temperature: 0.05}
  trainer: {max_steps: 1500}
omniglot-ridge:
  extends: [part/omniglot-metric, part/omniglot-muon]
  data: {augment: true}
  model: {regulariser: 50.0, scale: 30.0}
  trainer: {max_steps: 2000}
omniglot-logistic:
  extends: [part/omniglot-metric, part/omniglot-muon]
  data: {train_ways: 30, train_queries: 4, augment: true}
  model: {regulariser: 0.01}
  trainer: {max_steps: 2000}
omniglot-simpleshot:
  extends: [part/omniglot-muon]
  data: {supervised_batch: 128, augment: true}
  model: {weight_decay: 0.05, warmup: 0.05}
  trainer: {max_steps: 3000}
omniglot-incontext:
  data: {train_queries: 3, tasks_per_step: 8}
  model: {network: {strided: true}, optimizer: muon, lr: 0.002, warmup: 0.05, heads: 2}
  trainer: {max_steps: 6000, val_check_interval: 1000}
omniglot-maml:
  about: MAML with a cosine head
  bfloat16: true
  extends: [part/omniglot-any-ways]
  model: {network: {round_up: true}, weight_decay: 0.1}
  trainer: {max_steps: 4200, val_check_interval: 1400}
omniglot-fomaml:
  about: First-order MAML with a cosine head
  extends: [part/omniglot-any-ways]
  trainer: {max_steps: 3000, val_check_interval: 1000}
omniglot-metasgd: {extends: [part/omniglot-short]}
omniglot-mamlpp: {extends: [part/omniglot-short]}
omniglot-anil: {extends: [part/omniglot-short]}
omniglot-protomaml: {extends: [part/omniglot-short], model: {temperature: 16.0, inner_steps: 1, inner_lr: 0.005}}
omniglot-metacurvature: {extends: [part/omniglot-short]}
omniglot-imaml: {extends: [part/omniglot-short], model: {inner_steps: 3, regulariser: 5.0, solver_steps: 2}}
omniglot-joint:
  extends: [part/omniglot-gradient]
  # Labels are shuffled for each episode, so training has nothing to learn, and a higher rate only does harm.
  model: {eval_inner_steps: 5, lr: 0.0001}
  trainer: {max_steps: 200}
omniglot-lstm:
  about: The LSTM meta-learner with a cosine head
  extends: [part/omniglot-any-ways]
  model: {hidden: 8, forget_bias: 7.0}
  trainer: {max_steps: 500, val_check_interval: 250}
omniglot-reptile:
  about: Reptile with a cosine head
  extends: [part/omniglot-any-ways]
  data: {train_ways: 24, train_shots: 5, train_queries: 0}
  trainer: {max_steps: 1200, val_check_interval: 600}
omniglot-boil:
  extends: [part/omniglot-muon]
  data: {train_queries: 3, tasks_per_step: 8, augment: true, val_episodes: 200}
  model: {inner_lr: 0.5, warmup: 0.02}
  trainer: {max_steps: 3000, val_check_interval: 1000}
omniglot-metabaseline: {extends: [part/omniglot-embedding], model: {scale: 20.0}}
omniglot-feat: {extends: [part/omniglot-embedding], model: {temperature: 16.0}}
omniglot-relation: {extends: [part/omniglot-embedding]}
omniglot-baselinepp:
  extends: [part/omniglot-muon]
  data: {supervised_batch: 128, augment: true}
  model: {network: {round_up: true}, weight_decay: 0.05, warmup: 0.05}
  trainer: {max_steps: 3000, val_check_interval: 1000}
