# Asynchronous advantage actor-critic: workers send gradients without waiting for each other
algorithm: {name: a3c, lr: 1.0e-3, max_grad_norm: 1}
network: {hidden: [64, 64]}
actors: {segment: 16}
