# Flash-WAM, which is LingBot-VA distilled to one video step and two action steps. Nothing in its checkpoint says so, so
# they are set here. Its authors report 88.4% success on RoboTwin's clean scenes, against the teacher's 92.9%. We have not
# repeated that. They do not say which guidance they used, so it stays upstream's. Their code is CC BY-NC 4.0: check the
# weights' licence too.
model: NU-World-Model-Embodied-AI/FlashWAM-RoboTwin
embodiment: robotwin
device: cuda
dtype: bfloat16
sampling:
  num_inference_steps: 1
  action_num_inference_steps: 2
state_dir: ~/.local/state/dreamserve
