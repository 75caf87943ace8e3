"""The transforms that conf.yaml lists for one robot."""

from dreamserve_dreamzero.checkpoint.settings import WRITE_A_CONF
from dreamserve_wan.section import Section

_READ = {"VideoCrop", "VideoResize", "StateActionTransform", "ConcatTransform", "DreamTransform"}
_NO_EFFECT_AT_INFERENCE = {
    *("VideoToTensor", "VideoToNumpy", "StateActionToTensor", "StateActionPerturbation", "StateActionDropout"),
    *("VideoColorJitter", "VideoGrayscale", "VideoRandomGrayscale", "VideoRandomPosterize", "VideoRandomErasing"),
    *("VideoRandomRotation", "VideoHorizontalFlip", "VideoFocusRect"),
}


class Transforms:
    def __init__(self, training: Section, name: str) -> None:
        self._training = training
        self._by_kind: dict[str, list[Section]] = {}
        if name not in training["transforms"]:
            training["transforms"].fail(name, f"is missing, so the file may be another model's; {WRITE_A_CONF}")
        composed = training["transforms"][name]
        listed = Section(dict(enumerate(composed.get("transforms", list))), composed.file, composed.prefix)  # type: ignore[arg-type]
        for index in listed.values:
            transform = listed[index]
            if transform.target not in _READ | _NO_EFFECT_AT_INFERENCE:
                transform.fail("_target_", f"names {transform.target}, which is not supported")
            if transform.target == "VideoCrop" and self.all("VideoResize"):
                transform.fail("_target_", "crops after a resize, which is not supported")
            self._by_kind.setdefault(transform.target, []).append(transform)

    def all(self, kind: str) -> list[Section]:
        return self._by_kind.get(kind, [])

    def only(self, kind: str) -> Section:
        found = self.all(kind)
        if len(found) != 1:
            self._training.fail("transforms", f"has {len(found)} of {kind}; expected one")
        return found[0]

    def keys(self, kind: str) -> list[str]:
        """The video, state or action keys, in the order in which training joined them."""
        order = self.only("ConcatTransform")
        keys = order.get(f"{kind}_concat_order", list)
        if not keys:
            order.fail(f"{kind}_concat_order", "must name a key")
        return keys
