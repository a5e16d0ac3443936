# An ensemble of DQNs with randomized priors, for rewards that random actions do not find
algorithm: {name: bootstrapped-dqn, n_step: 1, batch_size: 64, lr: 3.0e-3, target_period: 2}
network: {hidden: [64]}
exploration: {base: 0.1}
