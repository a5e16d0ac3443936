seed: 3
steps: 1500
runner: local
init: null
env:
  id: FrozenLake-v1
  kwargs:
    is_slippery: false
    desc:
    - SF
    - FG
  wrappers: []
  max_episode_steps: null
  stack: 1
  crop: null
  grey: false
  resize: null
  clip_rewards: false
  life_ends: false
algorithm:
  name: q-table
  gamma: 0.99
  lr: 0.1
  lr_decay: true
  batch_size: 32
  n_step: 1
  double: true
exploration:
  kind: per-actor
  base: 0.4
  spread: 7.0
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
