seed: 3
steps: 1500
runner: local
init: null
env:
  id: Pendulum-v1
  kwargs: {}
  wrappers: []
  max_episode_steps: null
  stack: 1
  crop: null
  grey: false
  resize: null
  clip_rewards: false
  life_ends: false
algorithm:
  name: a3c
  gamma: 0.99
  lr: 0.001
  lr_decay: true
  optimizer: adam
  max_grad_norm: 1.0
  adam_eps: 1.0e-08
  entropy: 0.01
  value_weight: 0.5
  gae_lambda: 0.95
  max_staleness: null
network:
  hidden:
  - 8
  - 6
  encoder: null
  pad: true
  layer_norm: true
  activation: relu
  normalize: true
actors:
  count: 1
  cpus: 1.0
  envs: 4
  segment: 16
  timeout: 30.0
learner:
  count: 1
  device: auto
  threads: 1
  mixed_precision: false
  compile_after: 20000
eval:
  every: null
  episodes: 2
  kwargs: {}
  max_steps: null
stop:
  return: null
  seconds: null
checkpoint:
  seconds: 60.0
  keep: 3
metrics:
  port: null
  host: 127.0.0.1
  seconds: 1.0
  tensorboard: false
cluster:
  wait_seconds: 20.0
redis:
  url: null
