# Each method from scratch, on equal terms: one network, and 8,333 steps of 120 images, which is one million.
# For a method with a row in docs/results.md, one setting is the best of three trials on CIFAR-FS's validation classes.
part/recipe:
  model:
    network: {class_path: fewshot.Conv4, filters: 32}
    optimizer: muon
    lr: 0.005
    weight_decay: 0.05
    warmup: 0.02
    schedule: cosine

part/benchmark:
  extends: [part/recipe]
  data: {val_episodes: 200}
  trainer: {max_steps: 8333, val_check_interval: 2778}

data/cifarfs: {extends: [part/benchmark], recipes: [model, data], data: {class_path: datamodules.CIFARFS}}
data/fc100: {extends: [part/benchmark], recipes: [model, data], data: {class_path: datamodules.FC100}}
# The window leaves as many features as CIFAR's images give.
data/mini-imagenet:
  extends: [part/benchmark]
  recipes: [model, data]
  data: {class_path: datamodules.MiniImageNet}
  model: {network: {window: 4}}

part/four-tasks: {data: {train_queries: 5, tasks_per_step: 4}}
part/twenty-ways: {data: {train_ways: 20, train_queries: 5, tasks_per_step: 1}}
part/mini-batches: {data: {supervised_batch: 120}}
part/two-steps: {extends: [part/four-tasks], model: {inner_steps: 2, inner_lr: 0.1}}

recipe/maml: {extends: [part/two-steps], model: {eval_inner_steps: 5}}
recipe/protonet: {extends: [part/twenty-ways], model: {temperature: 16.0}}
recipe/fomaml: {extends: [part/two-steps], model: {eval_inner_steps: 5, inner_lr: 0.3}}
recipe/reptile:
  data: {train_shots: 6, train_queries: 0, tasks_per_step: 4}
  model: {inner_optimizer: adam, inner_lr: 0.001, inner_steps: 6, inner_batch: 10, eval_inner_steps: 10, eval_inner_batch: 25}
recipe/lstm: {extends: [part/two-steps], model: {hidden: 8, forget_bias: 6.0}}
recipe/matching: {extends: [part/twenty-ways]}
recipe/logistic: {extends: [part/twenty-ways], model: {regulariser: 1.0}}
recipe/ridge: {extends: [part/twenty-ways], model: {regulariser: 1000.0}}
recipe/anil: {extends: [part/two-steps], model: {eval_inner_steps: 5}}
recipe/boil: {extends: [part/four-tasks], model: {inner_steps: 1, inner_lr: 0.15}}
recipe/mamlpp: {extends: [part/two-steps]}
recipe/simpleshot: {extends: [part/mini-batches], model: {dropout: 0.4}}
recipe/finetune: {extends: [recipe/simpleshot]}
recipe/baselinepp: {extends: [recipe/simpleshot]}
recipe/metasgd: {extends: [part/two-steps], model: {inner_steps: 1}}
recipe/metacurvature: {extends: [part/two-steps], model: {inner_steps: 1}}
recipe/imaml: {extends: [part/two-steps], model: {inner_steps: 5, solver_steps: 2}}
recipe/protomaml: {extends: [part/four-tasks], model: {temperature: 16.0, inner_steps: 1, inner_lr: 0.01}}
recipe/unicorn: {extends: [part/two-steps], model: {inner_steps: 5}}
recipe/joint: {extends: [part/two-steps], model: {eval_inner_steps: 5}}
recipe/metabaseline: {extends: [part/twenty-ways]}
recipe/feat: {extends: [part/twenty-ways]}
recipe/relation: {extends: [part/twenty-ways]}
recipe/incontext: {extends: [part/four-tasks], model: {lr: 0.002, heads: 2}}

# The strongest Conv4 here. It has 64 filters, and sees three times as many images as the others, in small crops.
mini-imagenet-simpleshot:
  bfloat16: true
  data: {val_episodes: 400, crop_size: 48, crop_shares: [0.3, 1.0], supervised_batch: 128}
  model: {network: {filters: 64, window: 3}, average: true, dropout: 0.25, lr: 0.008}
  trainer: {max_steps: 24000, val_check_interval: 6000}
