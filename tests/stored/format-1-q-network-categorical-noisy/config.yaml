seed: 3
steps: 1500
runner: local
init: null
env:
  id: CartPole-v1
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
  name: rainbow
  gamma: 0.99
  lr: 0.003
  lr_decay: true
  batch_size: 32
  n_step: 3
  optimizer: adam
  max_grad_norm: 10.0
  adam_eps: 1.0e-08
  target: periodic
  target_period: 8
  double: true
  cautious: true
  dueling: true
  cut_returns: true
  distribution: categorical
  atoms: 5
  support: null
network:
  hidden:
  - 8
  - 6
  encoder: null
  pad: true
  layer_norm: true
  activation: relu
  normalize: true
exploration:
  kind: noisy
  base: 0.4
  spread: 7.0
  sigma: 0.1
  ladder: true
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
  prioritized: true
  alpha: 0.5
  beta: 0.4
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
