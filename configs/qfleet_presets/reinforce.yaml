# Policy gradient from Monte Carlo returns, with a learned baseline
extends: a2c
algorithm: {name: reinforce, rollout: 2048, lr: 5.0e-3}
