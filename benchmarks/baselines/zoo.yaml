# Tuned values from RL Baselines3 Zoo 2.9.2 (Antonin Raffin and contributors, MIT license):
# https://github.com/DLR-RM/rl-baselines3-zoo, hyperparams/{dqn,ppo,ppo_lstm,sac}.yml
#
# `budget` is the Zoo's number of environment steps. The settings named in `anneal` fall
# linearly to zero over the budget. Anything not given is the library's default.

dqn:
  CartPole-v1:
    budget: 50_000
    net_arch: [256, 256]
    learning_rate: 0.0023
    gamma: 0.99
    buffer_size: 100_000
    batch_size: 64
    learning_starts: 1_000
    train_freq: 256
    gradient_steps: 128
    target_update_interval: 10
    exploration_fraction: 0.16
    exploration_final_eps: 0.04
  Acrobot-v1: &dqn_acrobot
    budget: 100_000
    net_arch: [256, 256]
    learning_rate: 0.00063
    gamma: 0.99
    buffer_size: 50_000
    batch_size: 128
    learning_starts: 0
    train_freq: 4
    gradient_steps: -1 # one per environment step
    target_update_interval: 250
    exploration_fraction: 0.12
    exploration_final_eps: 0.1
  LunarLander-v3: *dqn_acrobot
  MountainCar-v0:
    budget: 120_000
    net_arch: [256, 256]
    learning_rate: 0.004
    gamma: 0.98
    buffer_size: 10_000
    batch_size: 128
    learning_starts: 1_000
    train_freq: 16
    gradient_steps: 8
    target_update_interval: 600
    exploration_fraction: 0.2
    exploration_final_eps: 0.07

ppo:
  CartPole-v1:
    budget: 100_000
    n_envs: 8
    n_steps: 32
    n_epochs: 20
    batch_size: 256
    gamma: 0.98
    gae_lambda: 0.8
    ent_coef: 0.0
    learning_rate: 0.001
    clip_range: 0.2
    anneal: [learning_rate, clip_range]
  Acrobot-v1: &ppo_acrobot
    budget: 1_000_000
    normalize: true
    n_envs: 16
    n_steps: 256
    n_epochs: 4
    gamma: 0.99
    gae_lambda: 0.94
    ent_coef: 0.0
  MountainCar-v0: {<<: *ppo_acrobot, n_steps: 16, gae_lambda: 0.98}
  LunarLander-v3:
    budget: 1_000_000
    n_envs: 16
    n_steps: 1_024
    n_epochs: 4
    batch_size: 64
    gamma: 0.999
    gae_lambda: 0.98
    ent_coef: 0.01

sac:
  Pendulum-v1:
    budget: 20_000
    learning_rate: 0.001

recurrent-ppo:
  CartPoleNoVel-v1:
    budget: 100_000
    n_envs: 8
    n_steps: 32
    batch_size: 256
    n_epochs: 20
    gamma: 0.98
    gae_lambda: 0.8
    learning_rate: 0.001
    clip_range: 0.2
    anneal: [learning_rate, clip_range]
    net_arch: {pi: [64], vf: [64]}
    policy_kwargs: {lstm_hidden_size: 64, ortho_init: false}
