# Atari's Pong with PPO, or another game by env.id (needs the atari extra)
extends: ppo
env: {id: ALE/Pong-v5, stack: 4, clip_rewards: true, life_ends: true}
steps: 10_000_000
algorithm: {rollout: 4096, batch_size: 1024, epochs: 4, lr: 6.0e-4, entropy: 0.01}
eval: {every: 250_000, max_steps: 27_000}
