# Tabular Q-learning, for Discrete and MultiDiscrete observations
algorithm: {name: q-table, n_step: 1, batch_size: 256}
replay: {prioritized: false}
