# LunarLander to 200 (needs the box2d extra)
extends: apex
env: {id: LunarLander-v3}
steps: 1_000_000
stop: {return: 200}
algorithm: {batch_size: 256, lr: 2.0e-3, n_step: 5, gamma: 0.995}
actors: {envs: 32}
