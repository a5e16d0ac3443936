# LunarLander to 200 (needs the box2d extra)
extends: ppo
env: {id: LunarLander-v3}
steps: 2_000_000
stop: {return: 200}
algorithm: {gamma: 0.995}
