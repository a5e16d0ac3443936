# CartPole to 475, with two actors and two shards
extends: apex
env: {id: CartPole-v1}
steps: 500_000
stop: {return: 475}
actors: {count: 2}
replay: {shards: 2}
