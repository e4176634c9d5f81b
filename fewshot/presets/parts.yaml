# `classifies` marks a method that cannot regress.
method/maml: {about: "MAML, with second derivatives", model: {class_path: fewshot.MAML}}
method/fomaml: {about: First-order MAML, model: {class_path: fewshot.FOMAML}}
method/reptile: {about: Reptile, model: {class_path: fewshot.Reptile}}
method/joint: {about: "One network for all tasks, then gradient steps (baseline)", model: {class_path: fewshot.Joint}}
method/metasgd: {about: "Meta-SGD: a learned rate for each weight", model: {class_path: fewshot.MetaSGD}}
method/anil: {about: "ANIL: only the head adapts", model: {class_path: fewshot.ANIL}}
method/mamlpp: {about: "MAML++: per-step rates and a multi-step loss", model: {class_path: fewshot.MAMLPlusPlus}}
method/lstm: {about: LSTM meta-learner, model: {class_path: fewshot.LSTMMetaLearner}}
method/protomaml: {classifies: true, about: "Proto-MAML: MAML from a head of prototypes", model: {class_path: fewshot.ProtoMAML}}
method/boil: {about: "BOIL: everything but the head adapts", model: {class_path: fewshot.BOIL}}
method/imaml: {about: Implicit MAML, model: {class_path: fewshot.ImplicitMAML}}
method/metacurvature: {about: "Meta-Curvature: a learned transform of each gradient", model: {class_path: fewshot.MetaCurvature}}
method/metabaseline: {classifies: true, about: "Meta-Baseline: the cosine to each class mean", model: {class_path: fewshot.MetaBaseline}}
method/feat: {classifies: true, about: "FEAT: prototypes that attend to each other", model: {class_path: fewshot.FEAT}}
method/relation: {classifies: true, about: Relation networks, model: {class_path: fewshot.RelationNetwork}}
method/baselinepp:
  classifies: true
  about: "Baseline++: a cosine classifier, fitted anew to each task"
  model: {class_path: fewshot.BaselinePlusPlus}
  data: {supervised_batch: 64, tasks_per_step: 1}
method/protonet: {classifies: true, about: Prototypical networks, model: {class_path: fewshot.ProtoNet}}
method/matching: {classifies: true, about: Matching networks, model: {class_path: fewshot.MatchingNetwork}}
method/ridge: {about: Closed-form ridge head (R2-D2), model: {class_path: fewshot.Ridge}}
method/logistic: {classifies: true, about: Logistic-regression head, model: {class_path: fewshot.Logistic}}
method/incontext: {about: A transformer that reads the support set, model: {class_path: fewshot.InContext}}
method/simpleshot:
  classifies: true
  about: "Supervised training, then the nearest class mean (baseline)"
  model: {class_path: fewshot.SimpleShot}
  data: {supervised_batch: 64, tasks_per_step: 1}
method/finetune:
  classifies: true
  about: "Supervised training, then a fresh linear head (baseline)"
  model: {class_path: fewshot.Finetune}
  data: {supervised_batch: 64, tasks_per_step: 1}
method/unicorn: {classifies: true, about: "UNICORN-MAML: a head that starts from one vector", model: {class_path: fewshot.UnicornMAML}}
method/rl2: {about: "RL²: a recurrent policy that learns as it plays", model: {class_path: fewshot.RL2}}
method/mixed: {about: A mixed-effects model with learned features (regression), model: {class_path: fewshot.MixedEffects}}
method/cavia: {about: "CAVIA: only a context vector adapts", model: {class_path: fewshot.CAVIA}}
method/cnp: {about: A conditional neural process (regression), model: {class_path: fewshot.CNP}}
method/tnp: {about: A transformer neural process (regression), model: {class_path: fewshot.TNP}}
method/dkt: {about: A deep-kernel Gaussian process (regression), model: {class_path: fewshot.DeepKernelGP}}
method/mixedlogistic: {about: A mixed-effects logistic model (a label and a task), model: {class_path: fewshot.MixedLogistic}}
