# DQN: one-step Q-learning with a target network, uniform replay and a decaying epsilon
algorithm:
  name: dqn
  double: false
  dueling: false
  n_step: 1
exploration: {kind: epsilon}
replay: {prioritized: false}
