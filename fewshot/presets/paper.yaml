# The papers' settings, read from their authors' code. `fewshot presets NAME` prints the deviations.
part/paper-omniglot:
  data: {class_path: datamodules.Omniglot}
  deviations:
    - Drawings are resized in grey with a Lanczos filter. Resizing the 1-bit files directly gives binary pixels.
part/paper-mini-imagenet:
  data: {class_path: datamodules.MiniImageNet, augment: false, test_episodes: 600}
part/paper:
  trainer: {val_check_interval: 2000}
  deviations:
    - The checkpoint is chosen on validation classes.

part/paper-maml:
  extends: [part/paper]
  data: {val_episodes: 1000, test_episodes: 600}
  model:
    normalisation: transductive
    adapt_norm: false
    lr: 0.001
    network: {class_path: fewshot.Conv4, init: xavier, norm_epsilon: 0.001}
  trainer: {max_steps: 60000}
  deviations:
    - Batch norm has a learned scale.
    - The loss is a mean, so the inner rate is the paper's times the ways.
part/paper-maml-omniglot:
  extends: [part/paper-omniglot, part/paper-maml]
  model: {inner_lr: 2.0, network: {strided: true, average: true, head_std: 1.0}}
  deviations:
    - Vinyals' 1,028 / 172 / 423 characters replace a random 1,100 / 100 / 423.
part/paper-maml-mini-imagenet:
  extends: [part/paper-mini-imagenet, part/paper-maml]
  data: {tasks_per_step: 4, train_queries: 15}
  model: {inner_lr: 0.05, inner_steps: 5, eval_inner_steps: 10, network: {filters: 32}}
  trainer: {gradient_clip_algorithm: value}
  deviations:
    - The authors clip at 10 a loss summed over 75 queries and divided by the shots. The limit here is that for a mean.

part/paper-reptile:
  extends: [part/paper, method/reptile]
  data: {tasks_per_step: 5, queries: 1, train_queries: 0, val_episodes: 1000, test_episodes: 10000}
  model:
    inner_optimizer: adam
    inner_lr: 0.001
    eval_inner_steps: 50
    network: {class_path: fewshot.Conv4, init: xavier, norm_epsilon: 0.001}
  trainer: {max_steps: 100000, val_check_interval: 20000}
  deviations:
    - Adam's moments are averaged over a step's tasks, rather than passed from each task to the next.
    - The loss is a mean rather than a sum, which under Adam matters only through its epsilon.
    - Inductive queries use the support set's statistics, rather than those of the support set and that query.
part/paper-reptile-omniglot:
  extends: [part/paper-omniglot, part/paper-reptile]
  data: {train_shots: 10}
  model: {network: {strided: true}}
  deviations:
    - Vinyals' split, with quarter turns in every part, replaces a random 1,200 / 423 with them in training only.
part/paper-reptile-mini-imagenet:
  extends: [part/paper-mini-imagenet, part/paper-reptile]
  data: {train_shots: 15}
  model: {inner_steps: 8, inner_batch: 10, network: {filters: 32}}
  deviations:
    - Pooling rounds down, which gives 800 features rather than 1,152, and follows batch norm rather than precedes it.
    - The images are Ravi's, of which the authors' list shares about half.

part/paper-protonet:
  extends: [part/paper, method/protonet]
  data: {tasks_per_step: 1}
  model: {lr: 0.001, schedule: halving, halve_every: 2000, network: {class_path: fewshot.Conv4}}
  trainer: {max_steps: 20000, val_check_interval: 500}
  deviations:
    - A fixed length replaces early stopping, and there is no retraining on the validation classes.

part/paper-matching:
  extends: [part/paper, method/matching]
  data: {tasks_per_step: 1}
  model: {lr: 0.0001, temperature: 1.0, network: {class_path: fewshot.Conv4, norm_epsilon: 0.001, dropout: 0.1}}
  trainer: {max_steps: 75000}
  deviations:
    - No code by the authors was found. The network, the optimiser and the length are those of Ravi and Larochelle's version.
    - Attention is a softmax over the support set, where that version sums cosines into logits.

part/paper-lstm:
  extends: [part/paper-mini-imagenet, part/paper, method/lstm]
  data: {tasks_per_step: 1}
  model: {lr: 0.001, hidden: 20, network: {class_path: fewshot.Conv4, filters: 32, norm_epsilon: 0.001}}
  trainer: {gradient_clip_val: 0.25}
  deviations:
    - Queries use the support set's statistics under the final weights, in training and testing alike.
    - The gates' biases start at the middle of their ranges, rather than at random within them.
    - The gradient is that of the mean loss, and is not divided by the batch size a second time.

paper/sinusoid-maml-10s:
  about: MAML on sinusoids (Finn et al., 2017)
  extends: [part/paper]
  data: {class_path: datamodules.Sinusoid, phase: [-3.141592653589793, 0.0], tasks_per_step: 25, test_episodes: 600}
  model: {class_path: fewshot.MAML, inner_lr: 0.001, eval_inner_steps: 10, lr: 0.001, network: {class_path: fewshot.MLP, init: small}}
  trainer: {max_steps: 70000}
paper/sinusoid-reptile-10s:
  about: Reptile's sine demo (Nichol et al., 2018)
  extends: [part/paper]
  data: {class_path: datamodules.Sinusoid, phase: [0.0, 6.283185307179586], tasks_per_step: 1, train_shots: 50, train_queries: 0, queries: 50, query_grid: true}
  model:
    class_path: fewshot.Reptile
    network: {class_path: fewshot.MLP, hidden: [64, 64], activation: tanh}
    inner_lr: 0.02
    inner_steps: 5
    inner_batch: 10
    eval_inner_steps: 32
    lr: 0.1
  trainer: {max_steps: 30000}
  deviations:
    - Support points are uniform at random, rather than taken from a grid of 50.

paper/omniglot-maml-5w1s:
  about: MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-omniglot, method/maml]
  data: {ways: 5, shots: 1, queries: 1, tasks_per_step: 32}
  model: {inner_steps: 1, eval_inner_steps: 3}
paper/omniglot-maml-5w5s:
  about: MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-omniglot, method/maml]
  data: {ways: 5, shots: 5, queries: 5, tasks_per_step: 32}
  model: {inner_steps: 1, eval_inner_steps: 3}
paper/omniglot-maml-20w1s:
  about: MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-omniglot, method/maml]
  data: {ways: 20, shots: 1, queries: 1, tasks_per_step: 16}
  model: {inner_steps: 5}
paper/omniglot-maml-20w5s:
  about: MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-omniglot, method/maml]
  data: {ways: 20, shots: 5, queries: 5, tasks_per_step: 16}
  model: {inner_steps: 5}
paper/mini-imagenet-maml-5w1s:
  about: MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-mini-imagenet, method/maml]
  data: {ways: 5, shots: 1, queries: 1}
  trainer: {gradient_clip_val: 0.1333}
paper/mini-imagenet-maml-5w5s:
  about: MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-mini-imagenet, method/maml]
  data: {ways: 5, shots: 5, queries: 5}
  trainer: {gradient_clip_val: 0.6667}

paper/omniglot-fomaml-5w1s:
  about: First-order MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-omniglot, method/fomaml]
  data: {ways: 5, shots: 1, queries: 1, tasks_per_step: 32}
  model: {inner_steps: 1, eval_inner_steps: 3}
paper/omniglot-fomaml-5w5s:
  about: First-order MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-omniglot, method/fomaml]
  data: {ways: 5, shots: 5, queries: 5, tasks_per_step: 32}
  model: {inner_steps: 1, eval_inner_steps: 3}
paper/omniglot-fomaml-20w1s:
  about: First-order MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-omniglot, method/fomaml]
  data: {ways: 20, shots: 1, queries: 1, tasks_per_step: 16}
  model: {inner_steps: 5}
paper/omniglot-fomaml-20w5s:
  about: First-order MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-omniglot, method/fomaml]
  data: {ways: 20, shots: 5, queries: 5, tasks_per_step: 16}
  model: {inner_steps: 5}
paper/mini-imagenet-fomaml-5w1s:
  about: First-order MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-mini-imagenet, method/fomaml]
  data: {ways: 5, shots: 1, queries: 1}
  trainer: {gradient_clip_val: 0.1333}
paper/mini-imagenet-fomaml-5w5s:
  about: First-order MAML (Finn et al., 2017), transductive
  extends: [part/paper-maml-mini-imagenet, method/fomaml]
  data: {ways: 5, shots: 5, queries: 5}
  trainer: {gradient_clip_val: 0.6667}

paper/omniglot-reptile-5w1s:
  about: Reptile (Nichol et al., 2018), inductive
  extends: [part/paper-reptile-omniglot]
  data: {ways: 5, shots: 1}
  model: {inner_steps: 5, inner_batch: 10, eval_inner_batch: 5}
paper/omniglot-reptile-5w1s-transductive:
  about: Reptile (Nichol et al., 2018), transductive
  extends: [paper/omniglot-reptile-5w1s]
  model: {normalisation: transductive}
paper/omniglot-reptile-5w5s:
  about: Reptile (Nichol et al., 2018), inductive
  extends: [part/paper-reptile-omniglot]
  data: {ways: 5, shots: 5}
  model: {inner_steps: 5, inner_batch: 10, eval_inner_batch: 5}
paper/omniglot-reptile-5w5s-transductive:
  about: Reptile (Nichol et al., 2018), transductive
  extends: [paper/omniglot-reptile-5w5s]
  model: {normalisation: transductive}
paper/omniglot-reptile-20w1s:
  about: Reptile (Nichol et al., 2018), inductive
  extends: [part/paper-reptile-omniglot]
  data: {ways: 20, shots: 1}
  model: {inner_lr: 0.0005, inner_steps: 10, inner_batch: 20, eval_inner_batch: 10}
  trainer: {max_steps: 200000}
paper/omniglot-reptile-20w1s-transductive:
  about: Reptile (Nichol et al., 2018), transductive
  extends: [paper/omniglot-reptile-20w1s]
  model: {normalisation: transductive}
paper/omniglot-reptile-20w5s:
  about: Reptile (Nichol et al., 2018), inductive
  extends: [part/paper-reptile-omniglot]
  data: {ways: 20, shots: 5}
  model: {inner_lr: 0.0005, inner_steps: 10, inner_batch: 20, eval_inner_batch: 10}
  trainer: {max_steps: 200000}
paper/omniglot-reptile-20w5s-transductive:
  about: Reptile (Nichol et al., 2018), transductive
  extends: [paper/omniglot-reptile-20w5s]
  model: {normalisation: transductive}
paper/mini-imagenet-reptile-5w1s:
  about: Reptile (Nichol et al., 2018), inductive
  extends: [part/paper-reptile-mini-imagenet]
  data: {ways: 5, shots: 1}
  model: {eval_inner_batch: 5}
paper/mini-imagenet-reptile-5w1s-transductive:
  about: Reptile (Nichol et al., 2018), transductive
  extends: [paper/mini-imagenet-reptile-5w1s]
  model: {normalisation: transductive}
paper/mini-imagenet-reptile-5w5s:
  about: Reptile (Nichol et al., 2018), inductive
  extends: [part/paper-reptile-mini-imagenet]
  data: {ways: 5, shots: 5}
  model: {eval_inner_batch: 15}
paper/mini-imagenet-reptile-5w5s-transductive:
  about: Reptile (Nichol et al., 2018), transductive
  extends: [paper/mini-imagenet-reptile-5w5s]
  model: {normalisation: transductive}

paper/omniglot-protonet-5w1s:
  about: Prototypical networks (Snell et al., 2017)
  extends: [part/paper-omniglot, part/paper-protonet]
  data: {ways: 5, shots: 1, train_ways: 60, train_queries: 5}
paper/omniglot-protonet-5w5s:
  about: Prototypical networks (Snell et al., 2017)
  extends: [part/paper-omniglot, part/paper-protonet]
  data: {ways: 5, shots: 5, train_ways: 60, train_queries: 5}
paper/omniglot-protonet-20w1s:
  about: Prototypical networks (Snell et al., 2017)
  extends: [part/paper-omniglot, part/paper-protonet]
  data: {ways: 20, shots: 1, train_ways: 60, train_queries: 5}
paper/omniglot-protonet-20w5s:
  about: Prototypical networks (Snell et al., 2017)
  extends: [part/paper-omniglot, part/paper-protonet]
  data: {ways: 20, shots: 5, train_ways: 60, train_queries: 5}
paper/mini-imagenet-protonet-5w1s:
  about: Prototypical networks (Snell et al., 2017)
  extends: [part/paper-mini-imagenet, part/paper-protonet]
  data: {ways: 5, shots: 1, train_ways: 30}
  deviations:
    - The authors' code has no Mini-ImageNet loader, so the training ways are unverified.
paper/mini-imagenet-protonet-5w5s:
  about: Prototypical networks (Snell et al., 2017)
  extends: [part/paper-mini-imagenet, part/paper-protonet]
  data: {ways: 5, shots: 5, train_ways: 20}
  deviations:
    - The authors' code has no Mini-ImageNet loader, so the training ways are unverified.

paper/omniglot-matching-5w1s:
  about: Matching networks (Vinyals et al., 2016)
  extends: [part/paper-omniglot, part/paper-matching]
  data: {ways: 5, shots: 1, train_queries: 5}
paper/omniglot-matching-5w5s:
  about: Matching networks (Vinyals et al., 2016)
  extends: [part/paper-omniglot, part/paper-matching]
  data: {ways: 5, shots: 5, train_queries: 5}
paper/omniglot-matching-20w1s:
  about: Matching networks (Vinyals et al., 2016)
  extends: [part/paper-omniglot, part/paper-matching]
  data: {ways: 20, shots: 1, train_queries: 5}
paper/omniglot-matching-20w5s:
  about: Matching networks (Vinyals et al., 2016)
  extends: [part/paper-omniglot, part/paper-matching]
  data: {ways: 20, shots: 5, train_queries: 5}
paper/mini-imagenet-matching-5w1s:
  about: Matching networks (Vinyals et al., 2016)
  extends: [part/paper-mini-imagenet, part/paper-matching]
  data: {ways: 5, shots: 1}
  model: {full_context: true}
paper/mini-imagenet-matching-5w5s:
  about: Matching networks (Vinyals et al., 2016)
  extends: [part/paper-mini-imagenet, part/paper-matching]
  data: {ways: 5, shots: 5}
  model: {full_context: true}

paper/mini-imagenet-lstm-5w1s:
  about: LSTM meta-learner (Ravi and Larochelle, 2017)
  extends: [part/paper-lstm]
  data: {ways: 5, shots: 1}
  model: {inner_steps: 12}
  trainer: {max_steps: 75000}
paper/mini-imagenet-lstm-5w5s:
  about: LSTM meta-learner (Ravi and Larochelle, 2017)
  extends: [part/paper-lstm]
  data: {ways: 5, shots: 5}
  model: {inner_steps: 8}
  trainer: {max_steps: 50000}
