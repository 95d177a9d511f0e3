"""How much memory a job will take, worked out without running it."""

from jaxcomp.llm.api import plan as plan_quantization
from jaxcomp.llm.memory.plan import Plan
from jaxcomp.optim.plan import TrainingPlan, plan_training

__all__ = ["Plan", "TrainingPlan", "plan_quantization", "plan_training"]
