relative_action: true
relative_action_keys: [joint_position, gripper_position]
transforms:
  oxe_droid:
    transforms:
      - _target_: VideoCrop
        apply_to: &views [video.exterior_image_1_left, video.exterior_image_2_left, video.wrist_image_left]
        scale: 0.95
      - {_target_: VideoResize, apply_to: *views, height: 32, width: 48}
      - _target_: StateActionTransform
        apply_to: [state.joint_position, state.gripper_position, action.joint_position, action.gripper_position]
        normalization_modes:
          state.joint_position: min_max
          state.gripper_position: min_max
          action.joint_position: min_max
          action.gripper_position: min_max
      - _target_: ConcatTransform
        video_concat_order: *views
        state_concat_order: [state.joint_position, state.gripper_position]
        action_concat_order: [action.joint_position, action.gripper_position]
      - _target_: DreamTransform
