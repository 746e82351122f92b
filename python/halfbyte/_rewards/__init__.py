"""Runs reward functions in worker processes that can be killed."""

from halfbyte._rewards.batch import Batch, Completion, RunState
from halfbyte._rewards.pool import RewardPool
from halfbyte._rewards.settings import RewardSettings
from halfbyte._rewards.tally import Grade

__all__ = ["Batch", "Completion", "Grade", "RewardPool", "RewardSettings", "RunState"]
