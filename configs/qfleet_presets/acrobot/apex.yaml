# Acrobot to -100
extends: apex
env: {id: Acrobot-v1}
steps: 500_000
stop: {return: -100}
algorithm: {batch_size: 256, lr: 2.0e-3, n_step: 16, cut_returns: false}
exploration: {spread: 3}
network: {hidden: [64, 64]}
