# Soft actor-critic, for continuous and hybrid actions
algorithm: {name: sac, target: polyak, tau: 0.02, lr: 2.0e-3}
actors: {envs: 8}
replay: {prioritized: false, ratio: 32}
