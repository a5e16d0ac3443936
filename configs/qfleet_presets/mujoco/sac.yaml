# MuJoCo's HalfCheetah with SAC, or another task by env.id (needs the mujoco extra)
extends: sac
env: {id: HalfCheetah-v5}
steps: 100_000
actors: {envs: 4}
learner: {compile_after: 5_000}
replay: {ratio: 64, capacity: 1_000_000}
