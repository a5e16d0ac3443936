# Pendulum to -200
extends: q-sampling
env: {id: Pendulum-v1}
steps: 200_000
stop: {return: -200}
algorithm: {n_step: 3, gamma: 0.98}
