# Double DQN with a state value and advantages
extends: double-dqn
algorithm: {name: dueling-dqn, dueling: true}
