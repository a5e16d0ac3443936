# Continuous Q-learning that maximizes Q with the cross-entropy method
extends: naf
algorithm: {name: q-sampling, target_period: 8}
network: {hidden: [64, 64]}
