# Pendulum to -200
extends: ppo
env: {id: Pendulum-v1}
steps: 600_000
stop: {return: -200}
algorithm: {gamma: 0.95, entropy: 0}
