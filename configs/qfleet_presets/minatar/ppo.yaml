# MinAtar's Breakout, or another game by env.id (needs the minatar extra)
extends: ppo
env: {id: MinAtar/Breakout-v1, max_episode_steps: 10_000}
steps: 5_000_000
actors: {envs: 64}
algorithm: {rollout: 4096, epochs: 3, batch_size: 512}
network: {hidden: [128]}
