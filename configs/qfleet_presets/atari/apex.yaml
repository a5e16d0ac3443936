# Atari's Pong, or another game by env.id (needs the atari extra)
extends: apex
env: {id: ALE/Pong-v5, stack: 4, clip_rewards: true, life_ends: true}
steps: 10_000_000
actors: {segment: 64}
algorithm: {lr: 2.5e-4, adam_eps: 1.5e-4, target_period: 250}
replay: {capacity: 1_000_000, ratio: 4}
eval: {every: 100_000, max_steps: 27_000}
