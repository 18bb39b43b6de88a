# The standard preprocessing of a family of envs. An algorithm takes those settings that it has.
#   ids      a regular expression for the ENV strings that get it
#   unless   env arguments and wrappers that show that the user does their own preprocessing
#   tuned    the entry to use in each algorithm's own file, if that has another name
atari:
  ids: '(ale_py:)?(ALE/\w+(-v5)?|\w+NoFrameskip-v\d)'
  unless: [frameskip, obs_type, AtariPreprocessing, FrameStackObservation, MaxAndSkipObservation,
    AtariWrapper, MaxAndSkipEnv, WarpFrame]
  wrappers: [Atari]
  frame_stack: 4
  clip_rewards: true
atari-vector:
  ids: 'vector:(ale_py:)?ALE/\w+(-v5)?'
  unless: [stack_num, reward_clipping]
  tuned: atari
  env_kwargs: {stack_num: 1, reward_clipping: false}
  frame_stack: 4
  clip_rewards: true
