# CartPole to 475
extends: reinforce
env: {id: CartPole-v1}
steps: 1_000_000
stop: {return: 475}
