# Advantage actor-critic: one update on each short rollout
algorithm: {name: a2c, rollout: 256, lr: 2.0e-3, max_grad_norm: 1}
network: {hidden: [64, 64]}
