# MuJoCo's Hopper with PPO, or another task by env.id (needs the mujoco extra)
extends: ppo
env: {id: Hopper-v5}
steps: 3_000_000
actors: {envs: 8}
algorithm: {rollout: 1024, lr: 5.0e-4, gamma: 0.995, gae_lambda: 0.97, entropy: 0}
