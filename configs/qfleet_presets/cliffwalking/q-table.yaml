# CliffWalking's shortest path, -13
extends: q-table
env: {id: CliffWalking-v1, max_episode_steps: 200}
steps: 200_000
stop: {return: -13}
algorithm: {lr: 0.5}
