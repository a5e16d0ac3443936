# atari/ppo on 42×42 frames, for a machine without a GPU (needs the atari extra)
extends: atari/ppo
env: {kwargs: {img_height: 42, img_width: 42}}
steps: 2_500_000
algorithm: {rollout: 2048, batch_size: 256, lr: 2.5e-4}
