# Atari's Pong with IMPALA, or another game by env.id (needs the atari extra)
extends: impala
env: {id: ALE/Pong-v5, stack: 4, clip_rewards: true, life_ends: true}
steps: 10_000_000
algorithm: {batch_size: 512, lr: 6.0e-4}
network: {hidden: [512]}
eval: {every: 250_000, max_steps: 27_000}
