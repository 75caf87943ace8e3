"""The policy type `dreamserve`, for lerobot-rollout. LeRobot finds the rest by the names of the files."""

from lerobot_policy_dreamserve.configuration_dreamserve import DreamserveConfig

__all__ = ["DreamserveConfig"]
