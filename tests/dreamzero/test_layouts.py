"""How training joined the views: by the token count, the flag or the tag, and otherwise a guess with a warning."""

import logging

import numpy as np
import pytest

from dreamserve.errors import StartupError
from dreamserve_dreamzero.constants import PROMPT_TEMPLATES
from tests.support.checkpoints import (
    CONF,
    CONFIG,
    METADATA,
    copy_checkpoint,
    editing,
    make_runner,
    open_model,
    prepare,
    run_alone,
    transform,
)
from tests.support.episodes import CHECKPOINTS, DROID, drawn_frame, episode

TEMPLATE = "A robot does this: {task}"
GRID, ROW = [(0, 0), (0, 32)], [(0, 0), (48, 0)]  # the corners of two views


@pytest.fixture
def robot(tmp_path):
    def make(views=2, tokens=12, tag="kestrel", target=None, source="droid"):
        """A checkpoint with cameras video.0, video.1 and so on, each 32x48 on the canvas: 6 tokens on Wan2.1."""
        folder = copy_checkpoint(source, tmp_path / f"{len(list(tmp_path.iterdir()))}-{tag}")
        keys = [f"video.{view}" for view in range(views)]
        with editing(folder, CONF) as conf:
            transform(conf, "ConcatTransform")["video_concat_order"] = keys
            transform(conf, "VideoCrop")["apply_to"] = keys
            transform(conf, "VideoResize").update(apply_to=keys, height=32, width=48)
            conf["transforms"] = {tag: conf["transforms"]["oxe_droid"]}
        with editing(folder, METADATA) as metadata:
            metadata[tag] = metadata.pop("oxe_droid")
            metadata[tag]["modalities"]["video"] = {
                view: {"resolution": [320, 180], "fps": 15} for view in range(views)
            }
        with editing(folder, CONFIG) as head:
            head["diffusion_model_cfg"]["frame_seqlen"] = tokens
            head["target_video_height"], head["target_video_width"] = target or (None, None)
        return folder

    return make


def resized(robot, **changes):
    """A target size hides the layout from the token count."""
    return robot(**{"tokens": 24, "target": (64, 96)} | changes)


def request(pictures):
    recorded = episode("chunks").requests[0]
    state = {key.replace("observation/", "state."): value for key, value in recorded.items() if "position" in key}
    return state | {f"video.{view}": picture for view, picture in enumerate(pictures)} | {"prompt": "wave"}


def corners(policy, adapter=None):
    return [box[:2] for box in policy.spec.variants[adapter].embodiment.layout.boxes]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("backbone", "settings"),
    [({}, {}), ({"source": "wan22", "tokens": 6, "target": (64, 96)}, {"layout": "row"})],
    ids=["Wan2.1, by the token count", "Wan2.2, by the flag"],
)
def test_a_row_of_two_views_gives_the_actions_of_the_one_picture_that_they_make(robot, backbone, settings):
    two, one = robot(**backbone), robot(views=1, **backbone)
    for folder, width in ((two, 48), (one, 96)):  # no crop or resize, so that the test can join the views itself
        with editing(folder, CONF) as conf:
            transform(conf, "VideoCrop")["scale"] = 1
            transform(conf, "VideoResize")["width"] = width
        with editing(folder, METADATA) as metadata:
            for camera in metadata["kestrel"]["modalities"]["video"].values():
                camera["resolution"] = [width, 32]
    calls = [
        [np.stack([drawn_frame(camera, index)[:32, :48] for index in frames]) for camera in range(2)]
        for frames in ([0], [1, 2, 3, 4])
    ]
    apart = run_alone(make_runner(two, prompt_template=TEMPLATE, **settings), [request(views) for views in calls])
    joined = [request([np.concatenate(views, axis=2)]) for views in calls]
    np.testing.assert_array_equal(apart, run_alone(make_runner(one, prompt_template=TEMPLATE), joined))


@pytest.mark.parametrize(
    ("tokens", "right", "wrong", "expected"), [(12, "row", "grid", ROW), (24, "grid", "row", GRID)]
)
def test_the_token_count_settles_it_and_overrules_the_flag(robot, caplog, tokens, right, wrong, expected):
    folder = robot(tokens=tokens)
    for settings in ({}, {"layout": right}):
        assert corners(open_model(folder, prompt_template=TEMPLATE, **settings)) == expected
    assert not warnings(caplog)
    with pytest.raises(
        StartupError, match=f"--layout {wrong} makes {36 - tokens} tokens.* is {tokens}, which a {right}"
    ):
        open_model(folder, prompt_template=TEMPLATE, layout=wrong)


def test_a_count_that_no_layout_makes(robot):
    with pytest.raises(StartupError, match=r"frame_seqlen is 13, .* no other layout fits"):
        open_model(robot(tokens=13), prompt_template=TEMPLATE)


@pytest.mark.parametrize("tag", ["kestrel", "yam"])  # two cameras are not the YAM that NVIDIA trained
def test_a_layout_is_never_guessed(robot, caplog, tag):
    folder = resized(robot, tag=tag)
    assert corners(open_model(folder, prompt_template=TEMPLATE, layout="grid")) == GRID
    assert corners(open_model(folder, prompt_template=TEMPLATE, layout="row")) == ROW
    assert not warnings(caplog)
    with pytest.raises(StartupError, match=r"--layout grid .* --layout row"):
        open_model(folder, prompt_template=TEMPLATE)


def test_four_views_in_a_row_count_as_many_tokens_as_a_grid(robot, caplog):
    folder = robot(views=4, tokens=24)
    assert corners(open_model(folder, prompt_template=TEMPLATE, layout="row")) == [(48 * i, 0) for i in range(4)]
    assert not warnings(caplog)
    assert len(open_model(folder, prompt_template=TEMPLATE, layout="grid").robots[None].cameras) == 3
    assert "video.3" in caplog.text
    with pytest.raises(StartupError, match="--layout grid"):
        open_model(folder, prompt_template=TEMPLATE)


def test_known_robots_and_single_views_get_no_warning(robot, caplog):
    for name in ("droid", "wan22", "agibot", "yam"):
        open_model(CHECKPOINTS / name)
    for tag in ("agibot", "yam"):
        open_model(resized(robot, views=3, tag=tag))
    open_model(resized(robot, views=1), prompt_template=TEMPLATE)
    assert not warnings(caplog)


@pytest.mark.parametrize("tag", ["libero_sim", "yam"])
def test_a_sentence_that_a_fork_may_have_changed_is_never_guessed(robot, caplog, tag):
    folder = robot(tag=tag)
    open_model(folder, prompt_template=TEMPLATE)
    assert not warnings(caplog)
    with pytest.raises(StartupError, match="--prompt-template") as stopped:
        open_model(folder)
    assert PROMPT_TEMPLATES[tag] in str(stopped.value)


def test_the_layout_is_in_the_identity_the_log_and_the_page(robot, caplog):
    folder = resized(robot)
    with caplog.at_level(logging.INFO):
        grid, row = (make_runner(folder, prompt_template=TEMPLATE, layout=layout) for layout in ("grid", "row"))
        make_runner(DROID)
    assert grid.model.identities != row.model.identities
    assert "(64x96) is a 2x2 grid: video.0 top left, video.1 bottom left, black top right" in caplog.text
    assert "(32x96, resized to 64x96) is a row, from the left: video.0, video.1" in caplog.text
    assert "observation/wrist_image_left across the top" in caplog.text

    picture = row.policy.picture(prepare(row.policy, request([np.full((180, 320, 3), v, np.uint8) for v in (60, 200)])))
    assert picture.pixels.shape == (32, 96, 3)
    for view, level in zip(picture.views, (60, 200), strict=True):
        shown = picture.pixels[view.top : view.top + view.height, view.left : view.left + view.width]
        assert shown.shape == (32, 48, 3) and np.allclose(shown, level, atol=1)


@pytest.mark.parametrize("tag", ["kestrel", "libero_sim"])
def test_the_flags_go_to_the_adapter_that_needs_them(robot, tag):
    adapter = resized(robot, tag=tag, source="droid-lora")
    policy = open_model(DROID, adapter=[f"a={adapter}"], layout="row", prompt_template=TEMPLATE)
    assert corners(policy, "a") == ROW and corners(policy) == corners(open_model(DROID))
    templates = [variant.embodiment.template for variant in policy.spec.variants.values()]
    assert templates == [PROMPT_TEMPLATES["oxe_droid"], TEMPLATE]


def test_one_flag_does_not_answer_for_two_robots(robot):
    adapter = resized(robot, tag="yam", source="droid-lora")
    with pytest.raises(StartupError, match="kestrel and yam each need a --layout"):
        open_model(resized(robot), adapter=[f"a={adapter}"], layout="row", prompt_template=TEMPLATE)


def test_random_weights_have_no_use_for_the_flag():
    with pytest.raises(StartupError, match="no use for the option 'layout'"):
        open_model("random-14b", layout="grid")
