"""Joint training, then fine-tuning: the baseline for methods that learn a starting point."""

from datamodules import Episode
from datamodules.sampling.nested import concatenate
from fewshot.adaptation.task import Outcome
from fewshot.methods.maml import MAML


class Joint(MAML):
    """Trains one network on all tasks at once, with no regard for adaptation, and fine-tunes it at test.

        θ ← θ − β·∇L_support∪query(θ)

    It learns the mean of the task family. In classification labels are shuffled per episode, so that
    mean is uninformative; the fine-tuning baseline of the literature is `Finetune`. It takes `MAML`'s arguments.

    The "pretrained" baseline of Finn, Abbeel and Levine, 2017.

    Examples:
        >>> learner = fewshot.Joint(fewshot.MLP(1, 1), inner_steps=10, inner_lr=0.001)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])
    """

    second_order = False

    def meta_loss(self, episode: Episode) -> Outcome:
        x, y = concatenate([episode[:2], episode[2:]])
        return self.query_outcome(self.predictor(x, self.task_weights(x, y)).support_output, y)
