# Pendulum to -200
extends: naf
env: {id: Pendulum-v1}
steps: 200_000
stop: {return: -200}
algorithm: {n_step: 6, gamma: 0.95, lr: 3.0e-3, target_period: 32}
exploration: {base: 0.9}
network: {hidden: [64, 64]}
