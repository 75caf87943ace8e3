"""Values that DreamZero was trained with, and that no checkpoint stores.

They are copied from NVIDIA's implementation (github.com/dreamzero0/dreamzero at ab790c1), under the Apache License 2.0.
The latent statistics come to it from Alibaba's Wan2.1 and Wan2.2, under the same licence.
The sentence for two views in a row is RLinf's (github.com/RLinf/RLinf at a3816b5), also under the Apache License 2.0.
"""

_HEAD_AND_HANDS = (
    "A multi-view video shows that a robot {task} The video is split into four views: The top-left view shows the"
    " camera view from the robot's head, the top-right view shows the camera view from the right hand, the "
    "bottom-left view shows the camera view from the left hand, and the bottom-right view is a black screen "
    "(inactive view). The robot {task}"
)
_HUMAN = "A single view video shows that a human {task}"
_TWO_IN_A_ROW = (
    "A multi-view video shows that a robot {task} The video is split into two horizontal views: the left view shows"
    " the exterior camera and the right view shows the wrist camera. The robot {task}"
)

RLINF_TAGS = ("libero_sim", "franka_pnp")

PROMPT_TEMPLATES = {
    "oxe_droid": (
        "A multi-view video shows that a robot {task} The video is split into three views: The top view shows the"
        " camera view from the robot's wrist, the bottom-left view shows the camera view from the left exterior "
        "camera, and the bottom-right view shows the camera view from the right exterior camera. During training,"
        " one of the two bottom exterior views may be a black screen (dropped view). The robot {task}"
    ),
    "agibot": _HEAD_AND_HANDS,
    "yam": (
        "A multi-view video shows that a robot {task} The video is split into four views: The top-left view shows"
        " the top camera, the top-right view shows the right camera, the bottom-left view shows the left camera, "
        "and the bottom-right view is a black screen. The robot {task}"
    ),
    "xdof": _HEAD_AND_HANDS,
    "gr1_unified": _HUMAN,
    "mecka_hands": _HUMAN,
    **dict.fromkeys(RLINF_TAGS, _TWO_IN_A_ROW),
}

NEGATIVE_PROMPT = (
    "Vibrant colors, overexposed, static, blurry details, text, subtitles, style, artwork, painting, image, "
    "still, grayscale, dull, worst quality, low quality, JPEG artifacts, ugly, mutilated, extra fingers, bad "
    "hands, bad face, deformed, disfigured, mutated limbs, fused fingers, stagnant image, cluttered background, "
    "three legs, many people in the background, walking backwards."
)

# By the VAE's class: each latent channel's mean, and then its deviation.
# fmt: off
LATENT_STATISTICS = {
    "WanVideoVAE": ((
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
        0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
    ), (
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
        3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160,
    )),
    "WanVideoVAE38": ((
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557,
        -0.1382, 0.0542, 0.2813, 0.0891, 0.1570, -0.0098, 0.0375, -0.1825,
        -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230,
        -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520, 0.3748,
        0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ), (
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013,
        0.8158, 1.0344, 0.5894, 1.0901, 0.6885, 0.6165, 0.8454, 0.4978,
        0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093,
        0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887,
        0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    )),
}
# fmt: on
