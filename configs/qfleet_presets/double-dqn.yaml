# DQN in which the online network selects the next action
extends: dqn
algorithm: {name: double-dqn, double: true}
