# Proximal policy optimization
extends: a2c
algorithm: {name: ppo, rollout: 2048, lr: 1.0e-3}
