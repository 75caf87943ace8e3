"""Reads a checkpoint's configuration files."""

from dataclasses import dataclass

import yaml

from dreamserve.checkpoint import Checkpoint
from dreamserve.errors import StartupError, one_line
from dreamserve_wan.section import Section, as_section

WRITE_A_CONF = 'docs/fine-tunes.md has a short one to adapt, under "Without conf.yaml"'
_CONF, _METADATA = "experiment_cfg/conf.yaml", "experiment_cfg/metadata.json"


@dataclass(frozen=True)
class Settings:
    config: Section  # config.json
    training: Section  # conf.yaml
    metadata: Section  # metadata.json, by embodiment

    @property
    def head(self) -> Section:
        return head_of(self.config)

    @property
    def saved_by_rlinf(self) -> bool:
        """RLinf writes its own training settings into config.json, which NVIDIA's code does not."""
        return "embodiment_tag" in self.config

    @property
    def wan22(self) -> bool:
        return self.head["vae_cfg"].target == "WanVideoVAE38"

    @property
    def frame_tokens(self) -> int:
        return self.head["diffusion_model_cfg"].count("frame_seqlen")

    @property
    def target_size(self) -> tuple[int, int] | None:
        """The height and width to which the canvas is resized, where the model does that."""
        if "target_video_height" in self.head and "target_video_width" in self.head:
            return self.head.count("target_video_height"), self.head.count("target_video_width")
        if self.wan22 and self.frame_tokens in (50, 55):
            return 176, 320  # NVIDIA's code falls back on this, in training too
        return None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Settings":
        config = read_config(checkpoint)
        has_conf = checkpoint.find(_CONF) is not None
        if checkpoint.find(_METADATA) is None:
            also = "" if has_conf else f". It has no {_CONF} either; {WRITE_A_CONF}"
            raise StartupError(
                f"{checkpoint.name} has no {_METADATA}, whose statistics scale the actions. Copy the one that these "
                f"weights were trained with (RLinf's metadata_json_path): another would give wrong actions{also}"
            )
        if not has_conf:
            raise StartupError(
                f"{checkpoint.name} has no {_CONF}, which says how training treated the pictures, state and actions. "
                f"Copy it from the training run. RLinf writes none; {WRITE_A_CONF}"
            )
        try:
            training = yaml.load(checkpoint.path(_CONF).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except (OSError, yaml.YAMLError) as error:
            raise StartupError(f"cannot read {_CONF} of {checkpoint.name}: {one_line(error)}") from error
        metadata = checkpoint.json(_METADATA)
        return cls(config, as_section(checkpoint, _CONF, training), as_section(checkpoint, _METADATA, metadata))


def read_config(checkpoint: Checkpoint) -> Section:
    return as_section(checkpoint, "config.json", checkpoint.json("config.json"))


def head_of(config: Section) -> Section:
    return config["action_head_cfg"]["config"]
