# DQN that learns the distribution of returns on 51 atoms
extends: dqn
algorithm: {name: c51, distribution: categorical}
