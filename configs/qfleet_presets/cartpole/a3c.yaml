# CartPole to 475
extends: a3c
env: {id: CartPole-v1}
steps: 1_000_000
stop: {return: 475}
actors: {count: 2}
