seed: 3
steps: 1500
runner: local
init: null
env:
  id: qfleet/Catch-v0
  kwargs:
    observation: pixels
    rows: 6
  wrappers: []
  max_episode_steps: null
  stack: 2
  crop: null
  grey: false
  resize: null
  clip_rewards: false
  life_ends: false
algorithm:
  name: dqn
  gamma: 0.99
  lr: 0.001
  lr_decay: true
  batch_size: 32
  n_step: 1
  optimizer: rmsprop
  max_grad_norm: 10.0
  rmsprop_eps: 0.01
  target: periodic
  target_period: 8
  double: false
  cautious: false
  dueling: false
  cut_returns: true
  distribution: none
  loss: huber
network:
  hidden:
  - 4
  encoder: null
  pad: true
  layer_norm: true
  activation: relu
  normalize: true
exploration:
  kind: epsilon
  start: 1.0
  end: 0.02
  fraction: 0.2
  decay: linear
actors:
  count: 1
  cpus: 1.0
  envs: 4
  segment: 32
  timeout: 30.0
replay:
  shards: 1
  capacity: 200
  ratio: 8.0
  warmup: 100
  prioritized: false
  memory_gb: null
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
  replay: true
metrics:
  port: null
  host: 127.0.0.1
  seconds: 1.0
  tensorboard: false
cluster:
  wait_seconds: 20.0
redis:
  url: null
