"""On-policy distillation: the student samples, and a teacher scores the same tokens."""

from torch import Tensor


def teacher_advantages(behaviour_logprobs: Tensor, teacher_logprobs: Tensor, weight: float) -> Tensor:
    """Added to the task's advantages after the critic's targets are formed, and after whitening."""
    return weight * (teacher_logprobs - behaviour_logprobs)
