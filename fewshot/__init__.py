"""Few-shot learning and meta-learning on PyTorch Lightning."""

from datamodules import InputError
from fewshot.dashboard import Dashboard
from fewshot.embedding import EmbeddingLearner
from fewshot.inner_loop import InnerLoopLearner
from fewshot.learner import MetaLearner
from fewshot.methods.anil import ANIL
from fewshot.methods.fomaml import FOMAML
from fewshot.methods.incontext import InContext
from fewshot.methods.joint import Joint
from fewshot.methods.logistic import Logistic
from fewshot.methods.lstm import LSTMMetaLearner
from fewshot.methods.maml import MAML
from fewshot.methods.mamlpp import MAMLPlusPlus
from fewshot.methods.matching import MatchingNetwork
from fewshot.methods.metasgd import MetaSGD
from fewshot.methods.protonet import ProtoNet
from fewshot.methods.reptile import Reptile
from fewshot.methods.ridge import Ridge
from fewshot.methods.simpleshot import SimpleShot
from fewshot.networks.conv4 import Conv4
from fewshot.networks.mlp import MLP
from fewshot.networks.pretrained import Pretrained
from fewshot.networks.resnet12 import ResNet12
from fewshot.runs.checkpoints import load
from fewshot.task import Outcome, Predictor, class_means, count_ways, one_hot, squared_distances

__all__ = [
    "ANIL",
    "FOMAML",
    "MAML",
    "MLP",
    "Conv4",
    "Dashboard",
    "EmbeddingLearner",
    "InContext",
    "InnerLoopLearner",
    "InputError",
    "Joint",
    "LSTMMetaLearner",
    "Logistic",
    "MAMLPlusPlus",
    "MatchingNetwork",
    "MetaLearner",
    "MetaSGD",
    "Outcome",
    "Predictor",
    "Pretrained",
    "ProtoNet",
    "Reptile",
    "ResNet12",
    "Ridge",
    "SimpleShot",
    "class_means",
    "count_ways",
    "load",
    "one_hot",
    "squared_distances",
]
