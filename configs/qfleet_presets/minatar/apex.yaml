# MinAtar's Breakout, or another game by env.id (needs the minatar extra)
extends: apex
env: {id: MinAtar/Breakout-v1, max_episode_steps: 10_000}
steps: 2_000_000
actors: {envs: 32}
replay: {ratio: 4}
algorithm: {batch_size: 256, target_period: 32}
