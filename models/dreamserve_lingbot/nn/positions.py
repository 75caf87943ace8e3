"""A chunk's rotary angles. Positions never restart, so they are worked out on the device for each chunk."""

import torch
from torch import Tensor

from dreamserve_lingbot.robot.embodiment import Embodiment
from dreamserve_wan.layers import angles, rotary_table, wants_pairs_apart


class Positions:
    def __init__(self, embodiment: Embodiment, head_width: int, device: torch.device) -> None:
        self._frames, side = embodiment.frames, head_width // 3
        self._apart = wants_pairs_apart(device)
        height, width = embodiment.latent_size
        video = torch.cartesian_prod(*map(torch.arange, (self._frames, height // 2, width // 2))).float()
        actions = torch.full((embodiment.action_tokens, 3), -1.0)
        within_frame = torch.arange(1, embodiment.actions_per_frame + 1) / (embodiment.actions_per_frame + 1)
        actions[:, 0] = (torch.arange(self._frames)[:, None] + within_frame).flatten()
        frame, row, column = torch.cat([video, actions]).T
        self._frame = frame[:, None].contiguous().to(device)
        self._frequencies = angles(torch.ones(1), head_width - 2 * side).to(device)
        self._place = torch.cat([angles(row, side), angles(column, side)], -1).to(device)

    def table(self, chunk: int) -> Tensor:
        """For its video and then its actions."""
        return rotary_table((self._frame + chunk * self._frames) * self._frequencies, self._place, apart=self._apart)
