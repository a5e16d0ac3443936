# Double DQN with prioritized experience replay
extends: double-dqn
algorithm: {name: prioritized-dqn}
replay: {prioritized: true}
