# CartPole to 475
extends: ppo
env: {id: CartPole-v1}
steps: 1_000_000
stop: {return: 475}
algorithm: {rollout: 512, epochs: 6, lr: 3.0e-3}
