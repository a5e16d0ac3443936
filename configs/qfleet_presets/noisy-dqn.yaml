# DQN that explores by noise on its weights
extends: dqn
algorithm:
  name: noisy-dqn
  target_period: 64  # noise tries few actions per state; fast target updates overestimate the others
exploration: {kind: noisy}
